"""Convert the tiny models that build.py made with mlx_lm, each into its folder's mlx/. This needs MLX."""

import shutil
import sys
import traceback
from pathlib import Path

from mlx_lm import convert


def main(out, *names):
    failed = []
    for name in names:
        unfinished = Path(out, name, "unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        try:
            convert(str(Path(out, name, "source")), str(unfinished), quantize=True)
            unfinished.rename(Path(out, name, "mlx"))
        except Exception:
            failed.append(f"FAILED {name}: {traceback.format_exc(limit=-1)[:500]}")
    sys.exit("\n".join(failed) or 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
