"""Seconds a step, from the hardware table and a few constants that hold for every run.

A kernel takes the time of its arithmetic plus that of its trips to memory. A collective takes its
bytes over the slowest link that its group crosses. A pipeline runs at the pace of its last stage,
which also computes the logits, and idles while it fills and drains.
"""

from dataclasses import astuple, dataclass

from labs.estimate.counts import Matrix, Stack, recomputed_share, score_flops, stacks
from labs.estimate.memory import optimizer_shard, rank_parameters
from labs.estimate.setup import Setup
from labs.spec.hardware import GpuSpec

SUSTAINED = 0.9  # of the best matmul: hours at the power limit, on shapes that nobody chose
FLASH = 0.6  # of that again, which fused attention reaches
BANDWIDTH = 0.75  # of a data sheet's bytes a second, for memory and links alike
LATENCY_S = 10e-6  # of one hop in a collective
LAUNCH_S = 20e-6  # for the host to launch one kernel from Python


@dataclass(frozen=True)
class StepTime:
    matmul: float
    attention: float
    elementwise: float
    launches: float  # the GPU waiting for the host
    model_parallel: float  # tensor, context, expert and pipeline traffic
    bubble: float
    data_parallel: float  # what is not hidden behind the backward pass
    optimizer: float

    @property
    def total(self) -> float:
        return sum(astuple(self))


def step_time(setup: Setup, gpu: GpuSpec, gpus_per_node: int = 8) -> StepTime:
    rank = _Rank(setup, gpu, gpus_per_node)
    matmul = attention = elementwise = talk = kernels = 0.0
    passes = 3 + recomputed_share(setup, setup)  # a backward pass costs two forward ones
    for stack in stacks(setup):
        layers = stack.layers / setup.pp
        matmul += layers * passes * rank.block_matmuls(stack)
        attention += (
            layers * (passes + (setup.recompute_granularity == "selective")) * rank.attention(stack)
        )
        elementwise += layers * passes * rank.elementwise(stack)
        talk += layers * (passes - 1) * rank.block_traffic(stack)
        kernels += layers * passes * (30 if setup.compile_blocks is False else 12)
    blocks = matmul + attention + elementwise + talk
    talk += rank.pipeline_traffic()
    logits = Matrix(setup.hidden_size, setup.padded_vocab, True, setup.target_length)
    matmul += 3 * rank.matmul(logits)
    trips = 40 if setup.cross_entropy_loss_fusion is False else 3 * setup.bytes_each
    elementwise += rank.moving(trips * rank.tokens(logits.tokens) * logits.outputs / setup.tp)
    busy = matmul + attention + elementwise + talk
    replayed = setup.cuda_graphs is not False and setup.tp * setup.pp * setup.cp == 1
    launches = 0.0 if replayed else max(0.0, kernels * LAUNCH_S - busy)

    count = setup.micro_batches
    bubble = (setup.pp - 1) / setup.chunks(setup) * (blocks + launches + rank.pipeline_traffic())
    reduce, gather = rank.gradient_traffic()
    if setup.overlap_grad_reduce is not False:
        # It hides behind the last backward pass, but for its last bucket.
        reduce = max(reduce - busy * 2 / 3, reduce * setup.pp / setup.num_layers / 2)
    if setup.overlap_param_gather:
        gather = max(gather - busy / 3, 0)
    # Zeroing, the norm, Adam's four reads and three writes, and the copy to 16 bits.
    update = rank.moving((120 if setup.fused_adam is False else 42) * optimizer_shard(setup, 0))
    times = [count * each for each in (matmul, attention, elementwise, launches, talk)]
    return StepTime(*(gpu.slowdown * each for each in (*times, bubble, reduce + gather, update)))


@dataclass(frozen=True)
class _Rank:
    """Seconds for one micro-batch's forward pass through each thing."""

    setup: Setup
    gpu: GpuSpec
    per_node: int

    def tokens(self, length: int) -> float:
        return self.setup.micro_batch_size * length / self.setup.cp

    def computing(self, flops: float) -> float:
        tflops = self.gpu.fp32_tflops if self.setup.fp32 else self.gpu.best_matmul_tflops
        return flops / (SUSTAINED * tflops * 1e12)

    def moving(self, size: float) -> float:
        return size / (BANDWIDTH * self.gpu.memory_gb_s * 1e9)

    def gathering(self, size: float, ranks: int, stride: int) -> float:
        """An all-gather or a reduce-scatter among ranks that lie `stride` apart: half of an
        all-reduce. Between nodes, the members on each node pool their network cards."""
        rate, together = self.gpu.link_gb_s, max(1, self.per_node // stride)
        if ranks > together:
            rate = min(rate, together * self.gpu.network_gb_s)
        return (
            size * (ranks - 1) / ranks / (BANDWIDTH * rate * 1e9)
            + LATENCY_S * (ranks - 1).bit_length()
        )

    def matmul(self, matrix: Matrix, copies: int = 1) -> float:
        tp, rows = self.setup.tp, self.tokens(matrix.tokens) * copies
        split = (
            (matrix.inputs, matrix.outputs / tp)
            if matrix.by_column
            else (matrix.inputs / tp, matrix.outputs)
        )
        size = self.setup.bytes_each * (rows * sum(split) + matrix.size / tp)
        return self.computing(2 * rows * matrix.size / tp) + self.moving(size)

    def block_matmuls(self, stack: Stack) -> float:
        copies = self.setup.moe_router_topk if self.setup.num_experts else 1
        return sum(map(self.matmul, stack.attention)) + sum(
            self.matmul(m, copies) for m in stack.mlp
        )

    def attention(self, stack: Stack) -> float:
        setup = self.setup
        share = setup.micro_batch_size / (setup.tp * setup.cp)
        arithmetic = self.computing(score_flops(setup, stack) * share)
        if setup.flash:  # it skips the masked half, unless context parallelism hands it a mask
            return arithmetic / FLASH / (2 if stack.causal and setup.cp == 1 else 1)
        scores = share * setup.num_attention_heads * stack.length * sum(stack.contexts)
        # Written, through the softmax, read; through dropout; and unfused, scaled and masked apart.
        trips = 4 + 2 * bool(setup.attention_dropout) + 4 * (setup.compile_blocks is False)
        return arithmetic + self.moving(scores * trips * setup.bytes_each)

    def elementwise(self, stack: Stack) -> float:
        setup = self.setup
        shares = setup.tp if setup.splits_sequence else 1
        stream = 5 * (len(stack.contexts) + 1) * setup.hidden_size / shares  # a norm and a residual
        wide = (stack.mlp[0].outputs + stack.mlp[1].inputs) / setup.tp
        wide *= setup.moe_router_topk if setup.num_experts else 1
        unfused = 2 if setup.compile_blocks is False else 1
        return self.moving(unfused * setup.bytes_each * self.tokens(stack.length) * (stream + wide))

    def block_traffic(self, stack: Stack) -> float:
        setup = self.setup
        row = setup.bytes_each * self.tokens(stack.length)
        seconds = (
            2 * (len(stack.contexts) + 1) * self.gathering(row * setup.hidden_size, setup.tp, 1)
        )
        if setup.tp_comm_overlap:  # half of it hides behind the matmuls that it feeds
            seconds /= 2
        keys = 2 * row * setup.cp * setup.query_groups * setup.head_size / setup.tp
        seconds += self.gathering(keys, setup.cp, setup.tp)
        routed = row * setup.hidden_size * setup.moe_router_topk / setup.tp
        return seconds + 2 * self.gathering(routed, setup.ep, setup.tp)

    def pipeline_traffic(self) -> float:
        """Both ways, for each chunk. Each tensor-parallel rank sends its share."""
        setup = self.setup
        if setup.pp == 1:
            return 0.0
        size = setup.bytes_each * self.tokens(setup.seq_length) * setup.hidden_size / setup.tp
        rate = self.gpu.link_gb_s if setup.ranks <= self.per_node else self.gpu.network_gb_s
        return 2 * setup.chunks(setup) * (size / (BANDWIDTH * rate * 1e9) + LATENCY_S)

    def gradient_traffic(self) -> tuple[float, float]:
        """Once a step: reducing fp32 gradients, and gathering weights for the distributed
        optimizer."""
        setup = self.setup
        dense, experts = rank_parameters(setup, 0)
        replicas = setup.dp * setup.cp

        def gathering(bytes_each: int) -> float:
            seconds = self.gathering(bytes_each * dense, replicas, setup.tp)
            if experts:
                seconds += self.gathering(
                    bytes_each * experts, replicas // setup.ep, setup.tp * setup.ep
                )
            return seconds

        if setup.use_distributed_optimizer:
            return gathering(4), gathering(setup.bytes_each)
        return 2 * gathering(4), 0.0
