import java.io.IOException;

/** Answers the kit's requests with the engine. */
public final class Adapter {
    private static Engine.Weight prepared;

    public static void main(String[] arguments) throws IOException {
        Protocol.serve((request, weight) -> switch (request.operation()) {
            case "weight" -> {
                var format = Engine.Format.named(weight.format());
                prepared = new Engine.Weight(format, weight.out(), weight.in(), weight.payload());
                yield "";
            }
            case "convert" -> Protocol.hex(Engine.pack(prepared));
            case "matmul" -> Protocol.hex(Engine.matmul(prepared, request.floats(), request.batch()));
            default -> throw new UnsupportedOperationException(request.operation());
        });
    }
}
