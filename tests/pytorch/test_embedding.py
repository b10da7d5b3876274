"""TableEmbedding against PyTorch's own embeddings and optimizers."""

import copy

import pytest

from ssp_coll import UsageError
from support.ranks import on_ranks

torch = pytest.importorskip("torch", reason="PyTorch is not installed: pip install torch")

from pytorch.replicas import assert_level  # noqa: E402
from ssp_coll.torch import TableEmbedding  # noqa: E402

ROWS = 30
ALL = torch.arange(ROWS)
FIRST = torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(0))
F = torch.nn.functional


def make(name, cols=4, **options):
    return TableEmbedding(name, ROWS, cols, init=lambda ids: FIRST[ids, :cols], **options)


@pytest.mark.parametrize("seed", range(3))
@on_ranks(3)
def test_sgd_through_any_lookups_is_the_mean_of_the_dense_gradients(comm, name, seed):
    def loss(lookup, bag, rank):
        torch.manual_seed(10 * seed + rank)
        ids = torch.randint(ROWS, (5, 8))
        offsets = torch.tensor([0, 3, 3, 20])
        results = [
            lookup(ids),
            lookup(ids[0, 0]),
            lookup(ids[:0]),
            lookup(ids.T.int()),
            bag(ids, mode="max"),
            bag(ids.flatten(), offsets, mode="mean"),
            bag(ids, mode="sum", per_sample_weights=torch.rand(5, 8)),
        ]
        return sum(result.sin().sum() for result in results)

    dense = FIRST.clone().requires_grad_()
    for rank in range(comm.size):
        loss(
            lambda ids: F.embedding(ids, dense),
            lambda ids, *offsets, **options: F.embedding_bag(ids, dense, *offsets, **options),
            rank,
        ).backward()
    embedding = make(name, lr=0.3, staleness=seed)
    embedding(ALL).sum().backward()
    embedding.zero_grad()
    embedding(ALL)  # No backward pass reaches this one.
    half = loss(embedding, embedding.bag, comm.rank) / 2
    half.backward(retain_graph=True)
    half.backward()
    comm.barrier()
    embedding.step()
    embedding.step()
    embedding.flush()
    torch.testing.assert_close(embedding(ALL), FIRST - 0.1 * dense.grad)
    embedding.close()


@pytest.mark.parametrize("cols", [1, 4])
@on_ranks(3)
def test_adagrad_shares_one_sum_for_each_row_between_ranks(comm, name, cols):
    embedding = make(name, cols, optimizer="adagrad", lr=0.5)
    expected, sums = FIRST[:, :cols].clone(), torch.zeros(ROWS, 1)
    torch.manual_seed(0)
    for turn in range(6):
        ids, slopes = torch.randint(ROWS, (2, 20)), torch.randn(2, 20, cols)
        if comm.rank == turn % comm.size:
            for lookup, slope in zip(ids, slopes, strict=True):
                (embedding(lookup) * slope).sum().backward()
        embedding.step()
        embedding.flush()
        gradient = torch.zeros(ROWS, cols).index_add_(0, ids.flatten(), slopes.flatten(0, 1))
        sums += gradient.square().mean(dim=1, keepdim=True)
        expected -= 0.5 * gradient / (sums.sqrt() + 1e-8)
    torch.testing.assert_close(embedding(ALL), expected)
    embedding.close()


def test_adam_on_one_rank_and_column_is_pytorchs():
    from ssp_coll.torch._row_rules import Adam

    weight = FIRST[:, :1].clone().requires_grad_()
    stock, rule = torch.optim.Adam([weight], 0.1), Adam(cols=1, ranks=1, staleness=0)
    rows = F.pad(weight.detach(), (0, rule.state_cols))
    for step in range(20):
        weight.grad = (step * FIRST[:, 1:2]).cos()
        stock.step()
        rows += rule.increments(weight.grad, rows[:, 1:], 0.1)
    torch.testing.assert_close(rows[:, :1], weight)


@pytest.mark.parametrize(("optimizer", "lr"), [("sgd", 0.1), ("adagrad", 0.3), ("adam", 0.05)])
@on_ranks(3)
def test_uneven_stale_training_converges_and_ends_level(comm, name, optimizer, lr):
    embedding = make(name, optimizer=optimizer, lr=lr, staleness=2)
    torch.manual_seed(comm.rank)
    for _ in range(150 + 10 * comm.rank):
        (embedding(torch.randint(ROWS, (20,))) - 1).square().sum().backward()
        embedding.step()
    embedding.flush()
    assert (embedding(ALL) - 1).abs().mean() < 0.05
    assert_level(comm, [embedding(ALL)])
    embedding.close()


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
@on_ranks(3)
def test_a_checkpoint_holds_the_optimizers_state(comm, name, optimizer, tmp_path):
    def train(embedding):
        for _ in range(3 if comm.rank == 1 else 0):
            embedding(ALL).square().sum().backward()
            embedding.step()
        embedding.flush()
        vectors = embedding(ALL)
        comm.barrier()
        return vectors

    first = make(name, optimizer=optimizer, lr=0.1)
    train(first)
    first.save(tmp_path / "rows")
    resumed = TableEmbedding(f"{name} resumed", ROWS, 4, optimizer=optimizer, lr=0.1)
    resumed.load(tmp_path / "rows")
    assert torch.equal(train(resumed), train(first))
    first.close()
    resumed.close()


@on_ranks(3)
def test_scaled_gradients_are_unscaled_and_overflows_dropped(comm, name):
    embedding = make(name, lr=3)
    (embedding(ALL).sum() * (float("inf") if comm.rank == 1 else 1024)).backward()
    embedding.step(grad_scale=1024)
    embedding.flush()
    torch.testing.assert_close(embedding(ALL), FIRST - 2)
    embedding.close()


@on_ranks(3)
def test_default_rows_differ_though_ranks_share_a_seed(comm, name):
    torch.manual_seed(0)
    embedding = TableEmbedding(name, 3000, 2, optimizer="adam", lr=1)
    with torch.inference_mode():
        vectors = embedding(torch.arange(3000))
    assert len(vectors.unique(dim=0)) == 3000 and 0.9 < vectors.std() < 1.1
    embedding.close()


@on_ranks(3)
def test_bad_use_is_refused_and_loses_nothing(comm, name):
    embedding = make(name, lr=1)
    embedding(ALL).sum().backward()
    refused = {
        "optimizer='lion'": lambda: make("other", optimizer="lion", lr=1),
        "lr must": lambda: make("other", lr=-1),
        "cols must": lambda: make("other", cols=0, lr=1),
        "init must give": lambda: make("other", cols=5, lr=1),
        "function of ids": lambda: TableEmbedding("other", ROWS, 4, lr=1, init=FIRST),
        "already in use": lambda: make(name, lr=1),
        "not a list": lambda: embedding([1]),
        "not torch.float32": lambda: embedding(ALL.float()),
        str(ROWS): lambda: embedding(ALL + 1),
        "mode='min'": lambda: embedding.bag(ALL[None], mode="min"),
        "grad_scale must": lambda: embedding.step(0),
        r"save\(\)": lambda: copy.deepcopy(embedding),
    }
    for message, action in refused.items():
        with pytest.raises(UsageError, match=message):
            action()
    embedding.step()
    embedding.flush()
    torch.testing.assert_close(embedding(ALL), FIRST - 1)
    embedding.close()
