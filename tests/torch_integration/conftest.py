import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def never_tiny(monkeypatch):
    """The tests' models are so small that they might otherwise stay with PyTorch."""
    monkeypatch.setattr("kernelpick.torch._tiny._MOST_ELEMENTS", 0)


@pytest.fixture
def steps():
    """The steps that run, in order."""
    from kernelpick.torch._program import interceptor

    seen = []

    def note(step, *operands):
        seen.append(step)
        return step(*operands)

    token = interceptor.set(note)
    yield seen
    interceptor.reset(token)


@pytest.fixture
def stretches(monkeypatch):
    """For each stretch that ran, the kinds of its instructions. None if PyTorch ran it."""
    from kernelpick.torch import _stretches

    seen, run = [], _stretches.StretchStep._run

    def noting(self, *arguments, **options):
        results = run(self, *arguments, **options)
        seen.append(self._schedule and [kind for _, kind in self._instructions])
        return results

    monkeypatch.setattr(_stretches.StretchStep, "_run", noting)
    return seen


@pytest.fixture
def check():
    """Asserts that a module gives another's values, shapes and layouts."""
    from torch.utils._pytree import tree_leaves

    def same(fast, model, *inputs, tolerance=1e-4):
        with torch.no_grad():
            with torch.random.fork_rng():
                got = tree_leaves(fast(*(x.clone() for x in inputs)))
            wanted = tree_leaves(model(*(x.clone() for x in inputs)))
        for ours, theirs in zip(got, wanted, strict=True):
            scale = float(theirs.abs().max()) if theirs.numel() else 0
            torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale)
            assert ours.is_contiguous() or not theirs.is_contiguous()

    return same
