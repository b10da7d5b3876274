"""Accuracy against DDP. All modes get the same first model, batches and schedule."""

import argparse
import statistics
from collections import Counter
from pydoc_data.topics import topics

import torch
from common import comm, say
from digits import digits, make_cnn, percent_right
from torch import nn

from ssp_coll.torch import WeakOptimizer

BATCH = 16
MODES = {
    "ddp": None,
    "s=0": {},
    "s=8": {"staleness": 8},
    "s=8,no-lead": {"staleness": 8, "lead": False},
    "s=8,betas": {"staleness": 8, "betas": (0.6, 0.9)},
}


def own_batches(order):
    """This rank's part of each whole global batch."""
    whole = len(order) // (comm.size * BATCH) * comm.size * BATCH
    return order[:whole].view(-1, comm.size, BATCH)[:, comm.rank]


class Cnn:
    """SGD with momentum, at DDP's own settings. The score is test accuracy in percent."""

    MODES = "ddp", "s=8", "s=8,no-lead"

    def __init__(self):
        self.train, self.test = digits()

    def prepare(self):
        model = make_cnn()
        x, y = self.train
        batches = [(x[i], y[i]) for _ in range(8) for i in own_batches(torch.randperm(len(x)))]
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), batches

    def score(self, model):
        return percent_right(model, *self.test)


class CharacterModel(nn.Module):
    def __init__(self, length, width=32):
        super().__init__()
        self.embed = nn.Embedding(128, width)
        self.position = nn.Parameter(torch.randn(length, width))
        options = {"dropout": 0, "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, **options) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, text):
        x = self.embed(text) + self.position
        mask = nn.Transformer.generate_square_subsequent_mask(text.shape[1])
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x).transpose(1, 2)


class Transformer:
    """AdamW on the characters of Python's help topics. The score is the held-out loss."""

    MODES = "ddp", "s=8x2", "s=8,betasx3"
    LENGTH, STEPS = 16, 400

    def __init__(self):
        text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
        pieces = torch.tensor(list(text)).unfold(0, self.LENGTH + 1, self.LENGTH + 1)
        held_out = torch.arange(len(pieces)) % 20 == 0
        self.train, self.test = pieces[~held_out], pieces[held_out]

    def prepare(self):
        model = CharacterModel(self.LENGTH)
        order = torch.randint(len(self.train), (self.STEPS * comm.size * BATCH,))
        batches = [(self.train[i, :-1], self.train[i, 1:]) for i in own_batches(order)]
        return model, torch.optim.AdamW(model.parameters(), 0.01), batches

    @torch.no_grad()
    def score(self, model):
        return nn.functional.cross_entropy(model(self.test[:, :-1]), self.test[:, 1:]).item()


def train(task, options, factor, seed):
    """The score, and this rank's count of results by their staleness."""
    torch.manual_seed(seed)
    model, optimizer, batches = task.prepare()
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, factor * optimizer.defaults["lr"], len(batches), cycle_momentum=False
    )
    trained, lags = model, Counter()
    if options is None:
        trained = nn.parallel.DistributedDataParallel(model)
    else:
        options = dict(options)
        if "betas" in options:
            optimizer.param_groups[0]["betas"] = options.pop("betas")
        optimizer = WeakOptimizer(optimizer, buffers=model, **options)
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(trained(x), y).backward()
        optimizer.step()
        schedule.step()
    if options is not None:
        for stats in optimizer.stats().values():
            lags.update(stats.staleness_histogram)
        optimizer.close()
    return (task.score(model) if comm.rank == 0 else 0), lags


TASKS = {"cnn": Cnn, "transformer": Transformer}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task", choices=TASKS)
parser.add_argument("--seeds", type=int, default=5)
parser.add_argument("--modes", nargs="+", help=f"of {list(MODES)}; s=8x2 doubles the learning rate")
args = parser.parse_args()
task = TASKS[args.task]()
say(f"# {task.__doc__}\n{'mode':15} {'mean lag':>8} {'mean':>8}  by seed")
for mode in args.modes or task.MODES:
    name, _, factor = mode.partition("x")
    runs = [train(task, MODES[name], float(factor or 1), seed) for seed in range(args.seeds)]
    scores, lags = zip(*runs, strict=True)
    lag = statistics.mean(list(sum(lags, Counter()).elements()) or [0])
    each = " ".join(f"{score:.3f}" for score in scores)
    say(f"{mode:15} {lag:8.1f} {statistics.mean(scores):8.3f}  {each}")
