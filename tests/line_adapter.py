"""An F32 adapter for every role, written from docs/reference/line-protocol.md, that misbehaves on request.

    line_adapter.py [MISBEHAVIOUR [OPERATION [OUT]]]

It misbehaves in that operation, for weights of OUT rows if that is given. It notes its process id in `started`.
"""

import os
import signal
import subprocess
import sys
import time
from array import array
from pathlib import Path

MISBEHAVIOUR, OPERATION, OUT = (*sys.argv[1:], None, None, None)[:3]


def note(pid, name):
    with Path(name).open("a") as file:
        print(pid, file=file)


def send(text):
    sys.stdout.write(text)
    sys.stdout.flush()


def forever(action):
    while True:
        action()


def spawn(**options):
    note(subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"], **options).pid, "spawned")


def hang():
    note(os.getpid(), "hanging")
    time.sleep(600)


def segfault():
    os.kill(os.getpid(), signal.SIGSEGV)


def log_megabytes(reply):
    for stream in (sys.stderr, sys.stdout):
        stream.write("chatter\n" * 500_000 + "no line break")
        stream.flush()
    send(reply)


# Each takes the right reply, and does something else.
MISBEHAVIOURS = {
    "segfault": lambda reply: segfault(),
    "abort": lambda reply: os.abort(),
    "exit": lambda reply: os._exit(0),
    "close-stdout": lambda reply: (os.close(1), hang()),
    "hang": lambda reply: hang(),
    "half-reply": lambda reply: (send(reply[:40]), os._exit(3)),
    "no-line-break": lambda reply: send(reply.rstrip()),
    "wrong-sequence": lambda reply: send(reply.replace(" ", " 9", 1)),
    "two-replies": lambda reply: send(reply * 2),
    "endless-replies": lambda reply: forever(lambda: send(reply)),
    "bad-status": lambda reply: send(reply.replace(" ok ", " fine ")),
    "bad-hex": lambda reply: send(reply.rstrip() + "zz\n"),
    "short": lambda reply: send(reply[:-9] + "\n"),
    "endless-log": lambda reply: forever(lambda: send("x" * 4096)),
    "endless-reply": lambda reply: (send(reply.rstrip()), forever(lambda: send("0" * 4096))),
    "crash-after-reply": lambda reply: (send(reply), segfault()),
    "crash-leaving-a-child": lambda reply: (spawn(), segfault()),
    "hang-with-children": lambda reply: (spawn(), hang()),
    "hang-with-a-daemon": lambda reply: (spawn(start_new_session=True), hang()),
    "megabytes-of-log": log_megabytes,
    "windows-style": lambda reply: send(reply[:20] + reply[20:].upper().replace("\n", " \r\n")),
    "protocol-2": lambda reply: send(reply.replace("ok 1 ", "ok 2 ")),
    "contract-2": lambda reply: send(reply.replace("1.0.0", "2.0.0")),
    **{
        status: lambda reply, status=status: send(reply.partition(" ok ")[0] + f" {status} größe\n")
        for status in ("ok", "refused", "unsupported", "error")
    },
}


def load(payload):
    import gguf

    path, name = payload.decode().split("\0")
    (tensor,) = (each for each in gguf.GGUFReader(path).tensors if each.name == name)
    return f"{'x'.join(map(str, tensor.data.shape))} {tensor.data.tobytes().hex()}"


def result(operation, out, in_, payload, weight):
    rows = [weight[o * in_ : (o + 1) * in_] for o in range(out)]
    if operation == "matmul":
        x = array("f", payload)
        xs = [x[at : at + in_] for at in range(0, len(x), in_)]
        sums = (sum(map(float.__mul__, each, row)) for each in xs for row in rows)
        return "f64 " + array("d", sums).tobytes().hex()
    return {
        "hello": lambda: "1 1.0.0",
        "convert": lambda: b"".join(weight[i::in_].tobytes() for i in range(in_)).hex(),
        "decode": lambda: weight.tobytes().hex(),
        "quantize": payload.hex,
        "load": lambda: load(payload),
    }.get(operation, str)()


def main():
    note(os.getpid(), "started")
    weight = array("f")
    while header := sys.stdin.readline():
        sequence, operation, _format, _layout, out, in_, _batch, size, *_ = header.split()
        payload = bytes.fromhex(sys.stdin.readline())
        assert len(payload) == int(size)
        if operation == "weight":
            weight = array("f", payload[: len(payload) // 4 * 4])
        reply = f"@layout-reply {sequence} ok {result(operation, int(out), int(in_), payload, weight)}\n"
        if operation == OPERATION and OUT in (None, out):
            print("last words", file=sys.stderr, flush=True)
            MISBEHAVIOURS[MISBEHAVIOUR](reply)
        else:
            send(reply)


if __name__ == "__main__":
    main()
