"""Small training programs, each drawn from a seed, for test_ac_random_*.py."""

import functools
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import (
    checkpoint,
    CheckpointPolicy,
    create_selective_checkpoint_contexts,
)


WIDTH, WIDE, CLASSES = 16, 96, 256


@torch.library.custom_op("random_programs::add_noise", mutates_args=())
def add_noise(x: torch.Tensor) -> torch.Tensor:
    return x + torch.randn(x.shape, dtype=x.dtype)


@torch.library.custom_op("random_programs::dequantize", mutates_args=())
def dequantize(packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return packed.to(dtype) / 32


add_noise.register_fake(torch.empty_like)
add_noise.register_autograd(lambda ctx, gradient: gradient)
dequantize.register_fake(lambda packed, dtype: torch.empty_like(packed, dtype=dtype))


def attend(x, dropout_p, **options):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(
        heads, heads, heads, dropout_p=dropout_p, **options
    )
    return mixed.transpose(1, 2).flatten(2)


def padding_mask(x):
    return (torch.arange(x.shape[1]) < x.shape[1] - 3)[None, None, None]


def mlp(block, x):
    return block.down(F.gelu(block.up(x)))


def post_norm_layer(block, x, dropout_p):
    """Each norm's output goes further than its statistics."""
    mixed = block.mix(attend(x, dropout_p, attn_mask=padding_mask(x)))
    x = F.layer_norm(x + F.dropout(mixed, dropout_p), (WIDTH,))
    return block.mix(F.layer_norm(x + F.dropout(mlp(block, x), dropout_p), (WIDTH,)))


def pre_norm_layer(block, x):
    x = x + block.mix(attend(F.rms_norm(x, (WIDTH,)), 0.0, is_causal=True))
    return x + mlp(block, F.rms_norm(x, (WIDTH,)))


def convnext_layer(block, x):
    x = F.layer_norm(x, (WIDTH,))
    spread = convolve(x, block.kernel[:, :1], groups=WIDTH)
    return x + mlp(block, F.layer_norm(spread, (WIDTH,)))


def convolve(x, weight, layout=torch.contiguous_format, **options):
    image = x.transpose(1, 2).unsqueeze(-1).contiguous(memory_format=layout)
    return F.conv2d(image, weight, padding=(1, 0), **options).squeeze(-1).mT


def read_then_decay(block, x):
    x = x * (block.state + 1)
    block.state.mul_(0.5)
    return x


def track_mean(block, x):
    centered = (x - block.state).sin()
    block.state.lerp_(x.detach().mean((0, 1)).to(block.state.dtype), 0.5)
    return centered


def shift_queue(block, x):
    scores = x @ block.queue.clone()
    block.queue[:, :2] = x.detach()[0, :2].T
    return scores


def write_to_slice(block, x):
    y = x.clone()
    y[..., :4] = x[..., 4:8].sin()
    return y


@torch.compiler.nested_compile_region
def region(x, up, down):
    return F.linear(F.linear(x, up).tanh(), down)


PURE = {
    "gelu": lambda block, x: F.gelu(x),
    "mlp": mlp,
    "gated_mlp": lambda block, x: block.down(F.silu(y := block.up(x)) * y.flip(-1)),
    "softmax": lambda block, x: x.softmax(-1),
    "over_batch": lambda block, x: x - x.mean(0),
    "cumsum": lambda block, x: x.cumsum(1) / 8,
    "in_place": lambda block, x: (x * 2).relu_(),
    "write_to_slice": write_to_slice,
    "split": lambda block, x: torch.cat([p.sin() for p in x.chunk(2, -1)[::-1]], -1),
    "transpose": lambda block, x: x.transpose(0, 1).cos().transpose(0, 1),
    "shift": lambda block, x: F.pad(x[:, :-1], (0, 0, 1, 0)) * x,
    "narrow": lambda block, x: x * x[..., :1].tanh(),
    "layer_norm": lambda block, x: F.layer_norm(x, (WIDTH,)),
    "rms_norm": lambda block, x: x * x.square().mean(-1, keepdim=True).add(1).rsqrt(),
    "attention": lambda block, x: attend(x, 0.0),
    "scores": lambda block, x: (x @ x.mT).softmax(-1) @ x,
    "post_norm_layer": lambda block, x: post_norm_layer(block, x, 0.0),
    "pre_norm_layer": pre_norm_layer,
    "dequantized": lambda block, x: x @ dequantize(block.packed, x.dtype),
}
# Backward compares values, some of which are equal.
TIES = {
    "amax": lambda block, x: x * torch.cat([x, x], -1).sin().amax(-1, keepdim=True),
    "amin": lambda block, x: x - (x * 1.7).amin(1, keepdim=True),
    "max": lambda block, x: x * (x * 1.3).max(),
    "maximum": lambda block, x: torch.maximum(x.relu(), x.flip(-1).relu()),
    "max_norm": lambda block, x: x * (x / 3).norm(torch.inf, -1, keepdim=True),
    "clamp": lambda block, x: (x * 3).clamp(-1, 1),
    "sort": lambda block, x: x.relu().sort(stable=True).values,
}
CONVOLUTIONS = {
    "conv": lambda block, x: convolve(x, block.kernel),
    "channels_last": lambda block, x: convolve(x, block.kernel, torch.channels_last),
    "depthwise": lambda block, x: convolve(x, block.kernel[:, :1], groups=WIDTH),
    "few_channels": lambda block, x: convolve(x[..., :3], block.kernel[:, :3]),
    "convnext_layer": convnext_layer,
}
RANDOM = {
    "dropout": lambda block, x: F.dropout(x, 0.3),
    "attention_dropout": lambda block, x: attend(x, 0.3),
    "noise": lambda block, x: x * torch.randn(x.shape, dtype=x.dtype),
    "bernoulli": lambda block, x: x * torch.empty_like(x).bernoulli_(0.7),
    "permutation": lambda block, x: x[..., torch.randperm(WIDTH)],
    "stochastic_depth": lambda block, x: x * (torch.rand(x.shape[0], 1, 1) < 0.7),
    "rrelu": lambda block, x: F.rrelu(x, training=True),
    "layer_with_dropout": lambda block, x: post_norm_layer(block, x, 0.1),
    "untagged_noise": lambda block, x: add_noise(x.contiguous()),
}
# checkpoint() cannot hold these, in eager mode or under plain torch.compile.
UNWRAPPED = {
    "untagged_noise": RANDOM["untagged_noise"],
    # Only forward reads the table, which is updated before backward.
    "codebook": lambda block, x: x + x.detach() @ block.table,
    "decay": read_then_decay,
    "running_mean": track_mean,
    "queue": shift_queue,
    "batch_norm": lambda block, x: block.norm(x.flatten(0, 1)).view(x.shape),
    "region": lambda block, x: region(x, block.up.weight, block.down.weight),
}
OPS = PURE | TIES | CONVOLUTIONS | RANDOM | UNWRAPPED


def save_matmuls(ctx, op, *args, **kwargs):
    if op is torch.ops.aten.addmm.default:
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


selective = functools.partial(create_selective_checkpoint_contexts, save_matmuls)


class Block(nn.Module):
    def __init__(self, op, residual, wrapper, is_heavy=False):
        super().__init__()
        self.bank = nn.Parameter(torch.randn(16384, WIDTH)) if is_heavy else None
        self.op, self.residual = OPS[op], residual
        self.wrapper = None if op in UNWRAPPED else wrapper
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, WIDE), nn.Linear(WIDE, WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.kernel = nn.Parameter(torch.randn(WIDTH, WIDTH, 3, 1) / 4)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.state = nn.Buffer(torch.randn(WIDTH))
        self.queue = nn.Buffer(torch.randn(WIDTH, WIDTH) / 4)
        self.table = nn.Buffer(torch.randn(WIDTH, WIDTH) / 4)
        self.packed = nn.Buffer(torch.randint(-8, 8, (WIDTH, WIDTH), dtype=torch.int8))

    def body(self, x):
        h = self.linear(x)
        if self.bank is not None:
            h = h + self.bank.sin().mean(0)
        y = self.op(self, h).tanh()
        return x + y if self.residual else y

    def forward(self, x):
        if self.wrapper == "checkpoint":
            return checkpoint(self.body, x, use_reentrant=False)
        if self.wrapper == "selective":
            return checkpoint(self.body, x, use_reentrant=False, context_fn=selective)
        return self.body(x)


@dataclass(frozen=True)
class Program:
    # Each block's op, whether it is residual, and its kind of checkpoint.
    blocks: tuple[tuple[str, bool, str | None], ...]
    # What is returned beside the loss: nothing, or a tensor that is left "unused",
    # "used" for a second loss, or "mutated" in place before that.
    output: str | None
    has_logits: bool
    precision: str
    shape: tuple[int, int]
    dynamic: bool
    graph_break: bool
    # Whether the caller divides a summed loss by the number of labels, which may be 0.
    sums_loss: bool = False
    # Whether the tables are updated through .data, which autograd does not see.
    hides_updates: bool = False
    # Whether its gradients outweigh its activations.
    is_heavy: bool = False

    @property
    def random_ops(self):
        return {op for op, _, _ in self.blocks if op in RANDOM}

    @classmethod
    def draw(cls, rng: random.Random) -> "Program":
        def block(ops):
            op = rng.choice(list(ops))
            wrapper = rng.choice([None] * 6 + ["checkpoint", "selective"])
            return op, rng.random() < 0.5, wrapper

        if rng.random() < 0.04:  # Deep enough to recompute a value twice.
            blocks = (block(["gelu", "softmax", "in_place", "dropout"]),) * 9
        else:
            groups = rng.choices(
                [PURE, PURE, TIES, CONVOLUTIONS, RANDOM, UNWRAPPED], k=3
            )
            blocks = tuple(map(block, groups[: rng.choice([1, 2, 2, 3])]))
        return cls(
            blocks,
            output=rng.choice([None, None, "unused", "used", "mutated"]),
            has_logits=(has_logits := rng.random() < 0.35),
            precision=rng.choice(["float32"] * 4 + ["bfloat16", "autocast"]),
            shape=rng.choice([(17, 101), (64, 32), (96, 16), (5, 331)]),
            dynamic=rng.random() < 0.08,
            graph_break=rng.random() < 0.08,
            sums_loss=has_logits and rng.random() < 0.5,
            hides_updates=rng.random() < 0.5,
        )


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        torch.manual_seed(0)
        self.program = program
        self.blocks = nn.ModuleList(Block(*b, program.is_heavy) for b in program.blocks)
        self.head = nn.Linear(WIDTH, CLASSES)
        self.dtype = torch.bfloat16 if program.precision == "bfloat16" else torch.float
        self.to(self.dtype)

    def autocast(self):
        return torch.autocast("cpu", enabled=self.program.precision == "autocast")

    def forward(self, x, labels):
        with self.autocast():
            x = first = self.blocks[0](x)
        if self.program.graph_break:
            torch._dynamo.graph_break()
        with self.autocast():
            for block in self.blocks[1:]:
                x = block(x)
            if self.program.has_logits:
                logits = self.head(x).flatten(0, 1).float()
                loss = F.cross_entropy(
                    logits,
                    labels.flatten(),
                    ignore_index=0,
                    reduction="sum" if self.program.sums_loss else "mean",
                )
            else:
                loss = (x.float() - 0.5).square().mean()
            if self.program.graph_break:
                self.update_table(self.blocks[0])
            return loss, (first * 2).sin() * 3 if self.program.output else None

    @torch.no_grad()
    def update_table(self, block):
        (block.table.data if self.program.hides_updates else block.table).mul_(-0.9)

    def inputs(self, shape, labelled=True):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(*shape, WIDTH, generator=generator).to(self.dtype)
        labels = torch.randint(CLASSES, shape, generator=generator)
        return x.requires_grad_(), labels * (labelled or not self.program.sums_loss)

    def loss_of(self, labels, loss, output):
        """What the caller does between forward and backward, in eager mode."""
        for block in self.blocks[int(self.program.graph_break) :]:
            self.update_table(block)
        if self.program.sums_loss:
            loss = loss / labels.count_nonzero()
        if self.program.output == "mutated":
            output.add_(1)
        if self.program.output in ("used", "mutated"):
            # On the CPU no limit sees the copy that mean() would make inside.
            return loss + output.float().mean()
        return loss
