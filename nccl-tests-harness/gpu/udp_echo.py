"""Start the echo example, and check its answers as an ordinary UDP client.

Usage: udp_echo.py BINARY
"""

import random
import socket
import subprocess
import sys

# The example's slots hold 2,048 bytes, and it does not answer what is longer.
LENGTHS = [0, 1, 15, 16, 17, 1000, 1472, 2047, 2048]
TOO_LONG = 2049
CLIENTS = 8


def count_wrong(port: int) -> int:
    """Send each length from several sockets, and return how many of them got wrong answers."""
    generator = random.Random(1)
    wrong = 0
    for _ in range(CLIENTS):
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.settimeout(30)
            client.bind(("127.0.0.1", 0))
            client.connect(("127.0.0.1", port))
            requests = [generator.randbytes(length) for length in LENGTHS]
            for request in bytes(TOO_LONG), *requests:
                client.send(request)
            # Several warps answer, in any order.
            wrong += sorted((client.recv(65536) for _ in requests), key=len) != requests
    return wrong


def main() -> None:
    command = [sys.argv[1], "127.0.0.1:0"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
    ) as echo:
        assert echo.stdout is not None
        try:
            wrong = count_wrong(int(echo.stdout.readline().removeprefix("listening on port ")))
            summary, _ = echo.communicate(timeout=30)
        finally:
            echo.kill()
    print(summary, end="")
    expected = f"received {CLIENTS * (len(LENGTHS) + 1)}, truncated {CLIENTS}, dropped 0\n"
    wrong += summary != expected or echo.returncode != 0
    print(f"wrong: {wrong}")
    sys.exit(wrong != 0)


if __name__ == "__main__":
    main()
