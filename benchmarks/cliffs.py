"""Lists the calls that take over 1.5 times their plain spelling, on one thread.

python -m benchmarks.cliffs [GROUP ...] [--all]
"""

import argparse

from .harness.pairs import least_seconds, use_one_thread


def main() -> None:
    use_one_thread()
    import numpy as np

    from .operations.cliff_cases import GROUPS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    parser.add_argument("--all", action="store_true", help="list the fast calls too")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {', '.join(unknown)}. Choose from {', '.join(GROUPS)}.")
    for group in options.groups or GROUPS:
        are_slow = []
        for pair in GROUPS[group]():
            found, wanted = np.asarray(pair.ours()), np.asarray(pair.plain())
            most = pair.tolerance * np.abs(wanted).max()
            np.testing.assert_allclose(found, wanted, rtol=0, atol=most, err_msg=pair.name)
            ours, plain = least_seconds([pair.ours, pair.plain], options.rounds)
            are_slow.append(ours > pair.allowed * plain)
            if are_slow[-1] or options.all:
                print(f"{ours / plain:6.2f}x {ours * 1e6:9.1f} µs  {pair.name}", flush=True)
        print(f"{group}: {sum(are_slow)} of {len(are_slow)} calls are too slow\n", flush=True)


if __name__ == "__main__":
    main()
