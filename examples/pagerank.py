"""PageRank by power iteration, in which each rank keeps the links into its own pages.

ssp-run -n 4 examples/pagerank.py --staleness 4
"""

import argparse
import itertools

import numpy as np

import ssp_coll

DAMPING, LINKS_PER_PAGE = 0.85, 8

parser = argparse.ArgumentParser(description="PageRank on stale scores.")
parser.add_argument("--staleness", type=int, default=2)
parser.add_argument("--pages", type=int, default=5000, help="on each rank")
parser.add_argument("--tolerance", type=float, default=1e-10, help="of a rank's change in a step")
args = parser.parse_args()
comm = ssp_coll.init()
pages = args.pages * comm.size

# Every page has links, and a few pages get most of them. A real program would read its own share.
random = np.random.default_rng(0)
sources = np.repeat(np.arange(pages), LINKS_PER_PAGE)
targets = random.permutation(pages)[(pages * random.random(sources.size) ** 3).astype(int)]
is_mine = targets // args.pages == comm.rank
sources, targets = sources[is_mine], targets[is_mine] % args.pages


def my_next(scores):
    inflow = np.bincount(targets, scores.ravel()[sources], args.pages) / LINKS_PER_PAGE
    return (1 - DAMPING) / pages + DAMPING * inflow


scores = np.full((comm.size, args.pages), 1 / pages)
for step in itertools.count(1):  # noqa: B007
    mine = my_next(scores)
    change = np.abs(mine - scores[comm.rank]).sum()
    ssp_coll.weak_allgather(mine, "scores", staleness=args.staleness, out=scores)
    if ssp_coll.converged(change, "stop", tolerance=args.tolerance, staleness=args.staleness):
        break

scores = ssp_coll.flush("scores")
residual = ssp_coll.weak_allreduce(np.abs(my_next(scores) - scores[comm.rank]).sum(), "residual")
if comm.rank == 0:
    print(f"residual {residual:.2e} total {scores.sum():.8f} best {scores.argmax()} steps {step}")
