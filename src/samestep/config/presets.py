"""Named recipes. Flags and config files override them."""

from samestep.config.flags import Settings

_SMALL = {"dim": 128, "heads": 4, "layers": 4, "seq": 64, "batch": 12}

PRESETS: dict[str, Settings] = {
    "small": _SMALL | {"steps": 2000},
    # The quickest found to a loss of 1.88 on Tiny Shakespeare.
    "shakespeare": {
        **_SMALL,
        "tokenizer": "char",
        "tie": False,
        "steps": 200,
        "optimizer": "muon",
        "momentum": 0.8,
        "schedule": "wsd",
        "warmup": 6,
        "min_lr": 0.0,
        "eval_every": 0,
    },
    "medium": {
        **{"dim": 384, "heads": 12, "layers": 12, "ffn": 1536, "seq": 256},
        **{"batch": 8, "micro_batch": 4, "steps": 5000},
    },
    "gpt2": {
        **{"tokenizer": "openai-community/gpt2", "dim": 768, "heads": 12, "layers": 12, "ffn": 2048},
        **{"seq": 1024, "batch": 512, "steps": 5000, "max_lr": 6e-4, "betas": (0.9, 0.95)},
    },
    # An equilibrium transformer that keeps up with an ordinary one. docs/benchmarks.md has its results.
    "eqprop": {
        **{"rule": "eqprop", "rotary": True, "gated": True, "qk_gain": 2.0, "jacreg": 0.25},
        **{"optimizer": "muon", "max_lr": 1e-2, "min_lr": 0.0, "schedule": "wsd"},
        # This block bends under the default nudge. A tenth of it settles in half the time, and needs no pair.
        **{"holo": 0, "beta": 0.002, "t2": 40, "damping": 1.0, "nudge_tol": 0.045},
    },
}
