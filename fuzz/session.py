"""Fuzzes one target in this process: `python -m fuzz.session TARGET FOLDER [libFuzzer's flags]`."""

import os
import sys
import traceback
from pathlib import Path
from random import Random

import atheris

from headrace.core.kernels import compile_all, kernel_modules


def main(name, folder, flags):
    os.environ["NUMBA_BOUNDSCHECK"] = "1"
    # Numba cannot compile instrumented code, so kernels are fuzzed without coverage of their own.
    with atheris.instrument_imports(["headrace"], exclude=kernel_modules(), enable_loader_override=False):
        from fuzz.targets import TARGETS
    compile_all()

    target, corpus = TARGETS[name], folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    seeds = target.seeds()
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    arguments = [name, str(corpus), f"-artifact_prefix={folder}/fault-", *flags]
    mutator = {"custom_mutator": _mixed(target.mutation(seeds))} if target.mutation else {}
    atheris.Setup(arguments, lambda data: _run(target, data, folder), **mutator)
    atheris.Fuzz()


def _mixed(mutation):
    def mutate(data, most, seed):
        random = Random(seed)
        return mutation(data, random)[:most] if random.random() < 0.5 else atheris.Mutate(data, most)

    return mutate


def _run(target, data, folder):
    """Goes on after a fault, and keeps the shortest input for each place. A Rust panic is no Exception."""
    try:
        target.accepts(data)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = [frame for frame in frames if "site-packages" not in frame.filename][-1]
        file = folder / f"fault-{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
        if not file.exists() or len(data) < file.stat().st_size:
            file.write_bytes(data)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
