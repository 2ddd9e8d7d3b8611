import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.HexFormat;

/** The layout-conformance line protocol, version 1. Nothing here depends on the code under test. */
final class Protocol {
    record Request(String operation, String format, String layout, int out, int in, int batch, byte[] payload) {
        float[] floats() {
            float[] values = new float[payload.length / Float.BYTES];
            ByteBuffer.wrap(payload).order(ByteOrder.LITTLE_ENDIAN).asFloatBuffer().get(values);
            return values;
        }

        /** For `load`: the file's path, then the tensor's name. */
        String[] pathAndName() {
            return new String(payload, StandardCharsets.UTF_8).split("\0", 2);
        }
    }

    interface Handler {
        /**
         * Returns the result. `weight` is the latest `weight` request, which may be this one. Throw
         * IllegalArgumentException to refuse bad input, and UnsupportedOperationException for what is not handled.
         */
        String answer(Request request, Request weight) throws Exception;
    }

    static String hex(byte[] bytes) {
        return HexFormat.of().formatHex(bytes);
    }

    static String hex(float[] values) {
        ByteBuffer bytes = ByteBuffer.allocate(values.length * Float.BYTES).order(ByteOrder.LITTLE_ENDIAN);
        bytes.asFloatBuffer().put(values);
        return hex(bytes.array());
    }

    static void serve(Handler handler) throws IOException {
        PrintStream replies = System.out;
        System.setOut(System.err); // so that no thread can print into the middle of a reply
        var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.US_ASCII), 1 << 16);
        Request weight = null;
        for (String header; (header = requests.readLine()) != null; ) {
            String[] word = header.split(" ");
            Request request = new Request(word[1], word[2], word[3], Integer.parseInt(word[4]),
                    Integer.parseInt(word[5]), Integer.parseInt(word[6]), HexFormat.of().parseHex(requests.readLine()));
            if (request.operation().equals("weight")) weight = request;
            String reply = "@layout-reply " + word[0] + " " + outcome(handler, request, weight).replace('\n', ' ');
            replies.writeBytes((reply + "\n").getBytes(StandardCharsets.UTF_8));
            replies.flush();
        }
    }

    private static String outcome(Handler handler, Request request, Request weight) {
        try {
            return switch (request.operation()) {
                case "hello" -> "ok 1 1.0.0";
                case "ping" -> "ok";
                default -> "ok " + handler.answer(request, weight);
            };
        } catch (IllegalArgumentException e) {
            return "refused " + e.getMessage();
        } catch (UnsupportedOperationException e) {
            return "unsupported " + e.getMessage();
        } catch (Exception e) {
            e.printStackTrace();
            return "error " + e;
        }
    }
}
