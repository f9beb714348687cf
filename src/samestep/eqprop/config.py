"""The flags of `--rule eqprop`, `adjoint` and `bptt`. Free of torch, so that `--help` is quick."""

import math
from dataclasses import dataclass, field, fields
from typing import Literal

from samestep.errors import UsageError, flag

DEFAULTS: dict[str, object] = {
    "dim": 64,
    "heads": 4,
    "seq": 32,
    "qk_norm": True,
    "batch": 16,
    "steps": 2000,
    "optimizer": "adamw",
    "wd": 1e-4,
    "clip": 1.0,
    # Evaluation takes --t1 Euler steps, so one batch of it costs more than a training step.
    "eval_every": 250,
    "eval_batches": 8,
}
"""What these rules use for the trainer's flags that the user leaves unset. The learning rate is not
here, because the trainer's own follows the optimizer and the width."""

_POSITIVE = {
    *("t1", "eps", "t2", "beta", "hr", "corr_every", "res_target"),
    *("free_tol", "free_iters", "nudge_tol", "nudge_iters", "damping", "memory", "qk_gain", "embed_std"),
}
TRANSFORMER_ONLY = ("rotary", "gated", "qk_gain", "embed_std", "leak", "sdpa")


@dataclass(frozen=True)
class EqpropConfig:
    """Equilibrium propagation (--rule eqprop). The adjoint and bptt rules share the relevant flags."""

    ROLE = "recipe"

    rotary: bool = field(default=False, metadata={"role": "fixed"})
    """Rotate queries and keys by their positions, instead of learning a table of positions."""
    gated: bool = field(default=False, metadata={"role": "fixed"})
    """A SwiGLU layer 8/3 × --dim wide, instead of a GELU layer 4 × --dim wide."""
    qk_gain: float = 1.0
    """Multiplies attention's scores, which QK-norm otherwise keeps within ± the root of a head's width."""
    embed_std: float = field(default=1.0, metadata={"role": "fixed"})
    """Standard deviation of the first embeddings."""

    solver: Literal["anderson", "euler"] = "anderson"
    """anderson is the fast step, and falls back to Euler for a sequence that does not converge.
    euler is the reference recipe."""
    leak: float = 1.0
    """Extra pull c of the state towards zero, in the force x - (1 + c) z + G(z)."""
    eps: float = 0.1
    """Size of an Euler step."""
    t1: int = 150
    """Euler steps of the free phase. Evaluation and sampling always take these."""
    t1max: int = 300
    """Euler: a sequence that has not settled after --t1 steps goes on, up to this many in all."""
    res_est: float = 1e-4
    """Euler: the residual at which a sequence has settled."""

    holo: int = 2
    """Nudged copies: 0 is plain one-sided eqprop, 2 a real pair, 3 or more a circle of complex nudges."""
    hr: float = 0.02
    """Strength of the nudge when --holo is 2 or more."""
    beta: float = 0.02
    """Strength of the nudge when --holo is 0."""
    t2: int = 20
    """Euler: nudged steps when --holo or --t2sel is 0."""
    t2sel: int = 40
    """Euler: nudged steps, of which each sequence keeps its steadiest estimate. 0 takes --t2 steps and
    keeps the last."""
    correction: bool = True
    """Cancel the antisymmetric part of the Jacobian while nudging. Without this the gradient is wrong."""
    track: bool = True
    """Euler, --holo 2: take the correction at the midpoint of the pair, not at the free state."""
    corr_every: int = 1
    """Euler: nudged steps between refreshes of the correction."""
    holofast: bool = False
    """Euler, --holo 2: compute one copy's correction and negate it for the other, as Anderson does."""
    sdpa: bool = False
    """Use fused attention in the training passes that need no derivative."""

    free_tol: float = 2e-3
    """Anderson: the free phase ends when the force is this fraction of the state."""
    free_iters: int = 60
    """Anderson: free iterations before a sequence falls back to Euler."""
    nudge_tol: float = 0.03
    """Anderson: the nudged phase ends when the force is this fraction of the nudge."""
    nudge_iters: int = 40
    """Anderson: nudged iterations before a sequence falls back to Euler."""
    damping: float = 0.8
    """Anderson: size of a plain step, as a fraction of the one that would be exact without the block."""
    memory: int = 3
    """Anderson: how many past steps it mixes."""
    warm_start: bool = True
    """Anderson: start a pair's second copy from the first one's mirror image, and let each solve hand on the
    step that it has computed but not yet checked."""
    tf32: bool = True
    """Anderson, on a GPU: use TF32 in the free phase and the correction, if their tolerances allow it."""

    jacreg: float = 0.1
    """First and least weight of the penalty on the block's Jacobian. 0 turns it off."""
    jacreg_max: float = 32.0
    """Most that the controller may raise that weight to."""
    res_target: float = 1.5e-3
    """The controller raises the weight while the residual after --t1 Euler steps is above this."""
    res_every: int = 10
    """Steps between measurements of that residual. 0 turns them and the controller off."""
    resreg: float = 0.0
    """Weight of the penalty on the squared residual after --t1 Euler steps. It makes every sequence take
    those steps, under either solver."""
    reg_delay: float = 0
    """The step at which both penalties start; 1e9 is never."""
    res_gate: float = 0.0
    """A sequence whose residual is above this contributes only its penalties. 0 turns the gate off."""

    cosine_every: int = field(default=0, metadata={"role": "output"})
    """Steps between measurements of the gradient's cosine with the exact one; 0 for none. Changes no bit."""

    @property
    def rounds_free_phase(self) -> bool:
        return self.tf32 and self.free_tol >= 2e-3  # TF32 leaves about 5e-4 of noise in the force

    @property
    def rounds_correction(self) -> bool:
        return self.tf32 and self.nudge_tol >= 1e-2

    def __post_init__(self) -> None:
        if self.solver not in ("anderson", "euler"):
            raise UsageError(f"--solver must be anderson or euler, not {self.solver!r}.")
        for each in fields(self):
            value = getattr(self, each.name)
            if each.type not in (int, float):
                continue
            positive = each.name in _POSITIVE
            kind = "a whole number" if each.type is int else "a finite number"
            number = isinstance(value, int if each.type is int else int | float) and math.isfinite(value)
            if not number or value < 0 or (positive and value == 0):
                bound = "above 0" if positive else "of 0 or more"
                raise UsageError(f"{flag(each.name)} must be {kind} {bound}, not {value!r}.")
            most = 1024 if each.name in ("holo", "memory") else 10**9  # those two are copies of the state
            if value > most:
                raise UsageError(f"{flag(each.name)} must be at most {most:,}, not {value!r}.")
        if self.holo == 1:
            raise UsageError("--holo must be 0 (plain, one-sided) or at least 2 (that many nudged copies).")
        if self.eps * (1 + self.leak) >= 2:
            raise UsageError(
                f"Euler steps of --eps {self.eps} diverge at --leak {self.leak}. "
                f"Keep --eps well below {2 / (1 + self.leak):.3g}; the default is 0.1."
            )
        if self.jacreg > self.jacreg_max:
            raise UsageError(
                f"--jacreg {self.jacreg} is above --jacreg-max {self.jacreg_max}. Raise --jacreg-max too."
            )
