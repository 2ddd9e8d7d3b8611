import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;

/** The way to your engine. Call it in logits(), which until then returns zeros. */
public final class Adapter {
    public static void main(String[] arguments) throws IOException {
        Protocol.serve((request, weight) -> {
            int[] tokens = new int[request.batch()];
            ByteBuffer payload = ByteBuffer.wrap(request.payload()).order(ByteOrder.LITTLE_ENDIAN);
            for (int at = 0; at < tokens.length; at++) tokens[at] = payload.getInt();
            return Protocol.hex(logits(StandardCharsets.UTF_8.decode(payload).toString(), tokens, request.out()));
        });
    }

    /** [tokens.length, words] from a GGUF file or a Hugging Face folder. Add no token of your own. */
    private static float[] logits(String path, int[] tokens, int words) {
        return new float[tokens.length * words];
    }
}
