from itertools import product

from labs.parallel import launch
from labs.parallel.groups import rank_groups
from labs.spec.layout import Layout


def test_groups_are_those_of_megatrons_rank_generator():
    sizes = list(product((1, 2, 3), (1, 4), (1, 2), (1, 4)))

    def theirs():
        from megatron.core.parallel_state import RankGenerator

        found = []
        for tp, pp, cp, ep in sizes:
            order = "tp-cp-ep-dp-pp"
            dense = RankGenerator(tp=tp, ep=1, dp=96 // (tp * pp * cp), pp=pp, cp=cp, order=order)
            experts = RankGenerator(tp=tp, ep=ep, dp=96 // (tp * pp * ep), pp=pp, cp=1, order=order)
            found.append(
                {kind: dense.get_ranks(kind) for kind in ("tp", "cp", "dp", "pp")}
                | {"ep": experts.get_ranks("ep")}
            )
        return found

    names = [
        f"{kind}_parallel_size"
        for kind in ("tensor_model", "pipeline_model", "context", "expert_model")
    ]
    ours = [
        rank_groups(Layout(world_size=96, **dict(zip(names, size, strict=True)))) for size in sizes
    ]
    assert launch(theirs, 1, device="cpu") == [ours]


def test_the_command(cli, tmp_path):
    words = [
        "groups",
        "--world-size",
        16,
        "--tensor-model-parallel-size",
        2,
        "--pipeline-model-parallel-size",
        4,
    ]
    groups = cli(*words, "--json", "--plot", tmp_path / "groups.png").json
    assert (groups["tp"][:2], groups["dp"][:3], groups["pp"][0]) == (
        [[0, 1], [2, 3]],
        [[0, 2], [1, 3], [4, 6]],
        [0, 4, 8, 12],
    )
    assert (tmp_path / "groups.png").read_bytes().startswith(b"\x89PNG")
    assert "13:t1d0p3" in cli(*words).out
    assert "across nodes is slow" in cli(*words, "--gpus-per-node", 1).out
    assert "world size of 8 or 16" in cli(*words, "--world-size", 12).refusal
