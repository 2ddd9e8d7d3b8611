import java.io.IOException;

/** Stand-ins for your converter and kernel, for Q8_0. Replace pack() and matmul() with calls to your own code. */
public final class Adapter {
    private static final int ELEMENTS = 32, BYTES = 34; // of a block: an fp16 scale, then 32 signed codes

    public static void main(String[] arguments) throws IOException {
        Protocol.serve(Adapter::answer);
    }

    private static String answer(Protocol.Request request, Protocol.Request weight) {
        if (!request.format().equals("Q8_0")) throw new UnsupportedOperationException(request.format());
        return switch (request.operation()) {
            case "weight" -> ""; // upload or prepack it here
            case "convert" -> Protocol.hex(pack(weight.payload(), weight.out(), weight.in()));
            case "matmul" -> Protocol.hex(matmul(weight.payload(), weight.out(), weight.in(), request.floats()));
            default -> throw new UnsupportedOperationException(request.operation());
        };
    }

    /** ROW_MAJOR to INPUT_BLOCK_MAJOR: block (o, b) moves to index b * out + o. */
    private static byte[] pack(byte[] w, int out, int in) {
        byte[] packed = new byte[w.length];
        for (int i = 0, blocks = in / ELEMENTS; i < out * blocks; i++)
            System.arraycopy(w, i * BYTES, packed, (i % blocks * out + i / blocks) * BYTES, BYTES);
        return packed;
    }

    /** y[batch, out] from x[batch, in] and a weight in INPUT_BLOCK_MAJOR. */
    private static float[] matmul(byte[] w, int out, int in, float[] x) {
        float[] y = new float[x.length / in * out];
        for (int at = 0; at < y.length; at++) {
            for (int b = 0; b < in / ELEMENTS; b++) {
                int block = (b * out + at % out) * BYTES, first = at / out * in + b * ELEMENTS;
                int exponent = w[block + 1] >> 2 & 31, mantissa = (w[block + 1] & 3) << 8 | w[block] & 255;
                float scale = exponent == 0 ? mantissa * 0x1p-24f : Math.scalb(1024f + mantissa, exponent - 25);
                float sum = 0;
                for (int i = 0; i < ELEMENTS; i++) sum += w[block + 2 + i] * x[first + i];
                y[at] += (w[block + 1] < 0 ? -scale : scale) * sum;
            }
        }
        return y;
    }
}
