"""Run one benchmark: `python -m benchmarks NAME`, from the root of a clone. `NAME --help` has its options."""

import argparse
import importlib
import sys

BENCHMARKS = {
    "builtin": "errors and times of the built-in problems",
    "problems": "the problems in examples/, against independent solutions",
    "hard": "evolutions and shapes in a folder, against stored solutions",
    "shedding": "vortices behind a cylinder, against published values",
    "inverse": "unknown numbers and functions in a folder, against their true values",
    "data": "stored data, beside classical regression",
    "choice": "auto's choice on small stored sets, and the bound of op.error",
    "trajectories": "stored trajectories, learned step by step",
    "peers": "beside DeepXDE and the textbook recipe",
    "fourier": "beside neuraloperator's FNO, and at larger sizes",
    "textbook": "the textbook recipe in plain PyTorch, and R, the unit of time",
    "wide": "every model, loss and optimizer, and larger sizes",
    "commands": "the cost of each command",
    "serving": "the speed and the refusals of predict",
    "errors": "each answer's estimated error against its true one, and corrections",
    "sweep": "parallel and long sweeps",
    "gallery": "the pictures and the page of docs/gallery.md",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name:<14}{about}" for name, about in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=BENCHMARKS, metavar="NAME")
    name = parser.parse_args(sys.argv[1:2] or ["--help"]).name
    sys.argv[:2] = [f"{parser.prog} {name}"]
    importlib.import_module(f"benchmarks.{name}").main()


if __name__ == "__main__":
    main()
