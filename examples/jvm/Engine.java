/** A small engine: a converter from ROW_MAJOR to INPUT_BLOCK_MAJOR, and a kernel that reads the result. */
final class Engine {
    /** A mistake to switch on, to see what the kit says about it. */
    private static final String FAULT = System.getenv().getOrDefault("EXAMPLE_FAULT", "");

    private static final boolean WRONG_LAYOUT = FAULT.equals("wrong-layout");
    private static final boolean SCALE_SIGN = FAULT.equals("scale-sign");
    private static final boolean SUBNORMAL_SCALE = FAULT.equals("subnormal-scale");
    private static final boolean DROPPED_BLOCKS = FAULT.equals("dropped-blocks");

    interface Decoder {
        void decode(byte[] data, int block, float[] values);
    }

    record Format(int elements, int bytes, Decoder decoder) {
        static Format named(String name) {
            return switch (name) {
                case "Q4_0" -> new Format(32, 18, Engine::decodeQ40);
                case "Q8_0" -> new Format(32, 34, Engine::decodeQ80);
                case "Q4_K" -> new Format(256, 144, Engine::decodeQ4K);
                default -> throw new UnsupportedOperationException(name);
            };
        }
    }

    record Weight(Format format, int out, int in, byte[] data) {
        Weight {
            if (in % format.elements() != 0) throw new IllegalArgumentException("a row ends inside a block");
            long size = (long) out * (in / format.elements()) * format.bytes();
            if (data.length != size) throw new IllegalArgumentException(data.length + " bytes, not " + size);
        }

        int blocks() {
            return in / format.elements();
        }
    }

    static byte[] pack(Weight w) {
        byte[] packed = new byte[w.data().length];
        int size = w.format().bytes(), blocks = w.blocks();
        for (int o = 0; o < w.out(); o++)
            for (int b = 0; b < blocks; b++)
                System.arraycopy(w.data(), (o * blocks + b) * size, packed, (b * w.out() + o) * size, size);
        return packed;
    }

    /** y[batch, out] = x[batch, in] times the transpose of w[out, in]. */
    static float[] matmul(Weight w, float[] x, int batch) {
        int out = w.out(), width = w.format().elements(), blocks = w.blocks();
        float[] y = new float[batch * out], values = new float[width];
        for (int b = 0; b < (DROPPED_BLOCKS ? blocks & ~1 : blocks); b++) {
            for (int o = 0; o < out; o++) {
                int index = WRONG_LAYOUT ? o * blocks + b : b * out + o;
                w.format().decoder().decode(w.data(), index * w.format().bytes(), values);
                for (int row = 0; row < batch; row++) {
                    float sum = 0;
                    for (int i = 0, at = row * w.in() + b * width; i < width; i++) sum += values[i] * x[at + i];
                    y[row * out + o] += sum;
                }
            }
        }
        return y;
    }

    /** Scales are finite, so the top exponent needs no case of its own. */
    private static float f16(byte[] data, int at) {
        int exponent = data[at + 1] >> 2 & 31, mantissa = (data[at + 1] & 3) << 8 | data[at] & 255;
        if (exponent == 0 && SUBNORMAL_SCALE) return 0;
        float size = exponent == 0 ? mantissa * 0x1p-24f : Math.scalb((float) (1024 + mantissa), exponent - 25);
        return data[at + 1] < 0 && !SCALE_SIGN ? -size : size;
    }

    private static void decodeQ40(byte[] data, int block, float[] values) {
        float scale = f16(data, block);
        for (int i = 0; i < 32; i++) values[i] = scale * ((data[block + 2 + i % 16] >> i / 16 * 4 & 15) - 8);
    }

    private static void decodeQ80(byte[] data, int block, float[] values) {
        float scale = f16(data, block);
        for (int i = 0; i < 32; i++) values[i] = scale * data[block + 2 + i];
    }

    private static void decodeQ4K(byte[] data, int block, float[] values) {
        float scale = f16(data, block), min = f16(data, block + 2);
        for (int k = 0; k < 8; k++) {
            int s = block + 4 + k % 4, first = data[s] & 255, second = data[s + 4] & 255, third = data[s + 8] & 255;
            int subScale = k < 4 ? first & 63 : third & 15 | first >> 6 << 4;
            int subMin = k < 4 ? second & 63 : third >> 4 | second >> 6 << 4;
            for (int j = 0; j < 32; j++) {
                int code = data[block + 16 + k / 2 * 32 + j] >> k % 2 * 4 & 15;
                values[32 * k + j] = scale * subScale * code - min * subMin;
            }
        }
    }
}
