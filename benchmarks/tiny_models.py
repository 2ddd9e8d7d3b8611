"""What the role `model` costs the kit for one format at the level `standard`, without the engine.

python benchmarks/tiny_models.py Q4_K activations=Q8_K kv_cache=Q4_0
"""

import resource
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from contract_fixtures.suite.scope import Scope
from contract_fixtures.tiny_models.plan import write_model
from layout_conformance.config.load import parse_config
from layout_conformance.roles.model import planned


def main(format: str, *declared: str) -> None:
    keys = dict(pair.split("=") for pair in declared)
    table = {"subjects": {"it": {"role": "model", "python": "none:none", "formats": [format], **keys}}}
    config = parse_config(table, Path(), "the arguments")
    start = time.process_time()
    calls = 0
    for _, golden in planned(config.subjects["it"], config.contract.format(format), config.contract, Scope()):
        for asked in (golden, *golden.closer_looks()[0]):
            with TemporaryDirectory() as folder:
                write_model(asked.model, Path(folder))
            asked.share(asked.expected)
            calls += 1
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(format, *declared, f"{calls} calls, {time.process_time() - start:.1f} s of CPU, {megabytes:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
