"""The keywords of `samestep.train` and `samestep.sample`, for editors. Written by scripts/write_flags.py."""

# fmt: off
# ruff: noqa: E501, RUF100

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

Location = str | PathLike[str]
Data = Location | Iterable[Any]  # files, or else texts, records or conversations in memory


class TrainFlags(TypedDict, total=False):
    config: Location | None
    """A TOML file of flags, such as a run's config.toml. Flags given here win."""
    preset: Literal["small", "shakespeare", "medium", "gpt2", "eqprop"] | None
    """A named recipe. Flags and --config win."""
    out: Location | None
    """The run folder. Default: the next runs/N."""
    resume: bool | None
    """Continue the run in --out, or start it if there is none. Flags left out keep their stored values."""
    from_: Location | None
    """Go on from this checkpoint as a new run. Flags may change all but the shape."""
    stop_after: int | None
    """Save and stop after this step, with the schedule unchanged."""
    dry_run: bool | None
    """Show the parameters, the batch's split and the memory for each rank, and stop."""
    gpu_memory: float | None
    """With --dry-run, plan for another machine's GPUs of this many GB. Default: 80 if --device cuda finds
    none."""
    corpus: Data | None
    """Files, folders, globs or hf://datasets/OWNER/NAME. With none, Python's own reference text."""
    tokenizer: Location | None
    """byte, char, bpe:N (trained on the corpus), a tokenizer.json, or a Hugging Face name. Default: byte, or
    that of --init."""
    encoding: str | None
    """The encoding of text files that have no byte-order mark. Default: UTF-8."""
    text_field: str | None
    """The field or column that holds a record's text. '' reads JSON and CSV files as plain text. Default:
    text."""
    chat: bool | None
    """The records are conversations. Default: if the first is one, and has no text field or the model a
    template."""
    fields: Mapping[str, str] | Sequence[str] | None
    """Which columns make a conversation, each as NAME=COLUMN: prompt=question completion=answer."""
    chat_template: Location | None
    """chatml, plain, none, a .jinja file, or a model to take it from. Default: that of --init."""
    val_tokens: int | None
    """Tokens to validate on; 0 for none. Default: all of --val, or the last tenth, at most 2**20."""
    val: Data | None
    """Files, folders or globs to validate on, each with a loss of its own."""
    weights: float | Sequence[float] | None
    """Mix the corpus arguments in these proportions, one number for each."""
    token_bytes: Literal[2, 4] | None
    """The width of an id in .bin files with no header. Default: from their first ids."""
    dim: int | None
    """Width, which is heads × head-dim. Default: 128, or that of --init; 64 under --rule eqprop."""
    heads: int | None
    """Attention heads. Default: from the width; 4 under --rule eqprop."""
    kv_heads: int | None
    """Key and value heads, for grouped-query attention. Default: as many as --heads."""
    head_dim: int | None
    """Width of a head. Default: from the width, 32 or 64."""
    layers: int | None
    """Blocks. Default: 4, or that of --init."""
    ffn: int | None
    """Feed-forward columns. Default: about 8/3 of the width."""
    seq: int | None
    """Context length in tokens. Default: 64; with --init that model's, but at most 512 for one from Hugging
    Face; for conversations, more if the longest needs it; 32 under --rule eqprop."""
    dropout: float | None
    """Dropout on each block's two branches. Default: 0.0."""
    qk_norm: bool | None
    """Normalise queries and keys, as Qwen3 does. Without it the model is Llama. Default: on, or that of
    --init."""
    tie: bool | None
    """Use the embedding as the output head. Default: on, or that of --init."""
    rope_theta: float | None
    """Base of the rotary positions. Default: 10000, or that of --init."""
    norm_eps: float | None
    """Added to the mean square in RMSNorm. Default: 1e-6, or that of --init."""
    vocab_size: int | None
    """Rows of the embedding. Default: as many as the tokenizer needs."""
    init: Location | None
    """Start from these weights: a run, a model file, an adapter, a Hugging Face folder, NAME or
    NAME@REVISION."""
    lora: int | None
    """Freeze the --init model, and train adapters of this rank; 0 trains all weights. Default: 0, or the rank
    of an adapter that --init names."""
    lora_alpha: float | None
    """The adapters are scaled by this over their rank. Default: twice the rank."""
    lora_targets: str | Sequence[str] | None
    """The linear layers to adapt, by the ends of their names, such as q_proj. Default: all but the head."""
    quantize: Literal["nf4", "none"] | None
    """Keep the frozen linear layers of --lora in 4 bits, as QLoRA does. Default: none, or that of --init."""
    model: Location | Callable[..., Any] | None
    """FILE.py:NAME, your own nn.Module or a function that makes one. It is called with vocab_size=."""
    model_args: Mapping[str, Any] | Sequence[str] | None
    """More arguments for --model, each as KEY=VALUE."""
    kind: Literal["transformer", "huggingface", "custom", "equilibrium"] | None
    """Who builds the network. Default: as --rule, --model and --init imply."""
    steps: int | None
    """Optimizer steps in the whole run. Default: 1000; for conversations, DPO and GRPO, as many as make 3
    epochs; 2000 under --rule eqprop."""
    tokens: int | float | str | None
    """In place of --steps: train on this many tokens, such as 2.5B or 1e9."""
    epochs: float | None
    """In place of --steps: go through the training data this many times."""
    skip_steps: int | Sequence[int] | None
    """Leave these steps out. Every other step keeps its rows and its learning rate."""
    batch: int | None
    """Sequences, pairs or prompts in a step over all ranks, before --accum-steps. Default: 32; 8 for
    conversations, DPO and GRPO; 16 under --rule eqprop."""
    accum_steps: int | None
    """Multiplies --batch. Only the product matters. Default: 1."""
    micro_batch: int | None
    """Sequences computed together; ranks share out the micro-batches. Default: from the batch and the model;
    1 for conversations on a CPU."""
    slices: int | None
    """Pieces that heads, feed-forward columns and the vocabulary are computed in. Default: --tp."""
    seed: int | None
    """Decides the initial weights, the order of the data and all noise. Default: 0."""
    rule: Literal["backprop", "eqprop", "adjoint", "bptt"] | None
    """How gradients are made. Every rule but the first brings its own kind of model. Default: backprop."""
    objective: Literal["cross-entropy", "dpo", "grpo"] | None
    """dpo learns from chosen and rejected replies, and grpo from the --reward of the model's own completions.
    Default: cross-entropy."""
    dpo_beta: float | None
    """How closely DPO holds the model to its first weights. Default: 0.1."""
    reward: str | Sequence[str] | None
    """FILE.py:NAME, a function with TRL's signature that scores completions. Several are added up."""
    generations: int | None
    """Completions of each prompt, which GRPO compares with one another. Default: 8."""
    max_new_tokens: int | None
    """The most tokens in a completion. Default: 256."""
    temperature: float | None
    """At which completions are drawn. Default: 1.0."""
    kl: float | None
    """The weight of GRPO's penalty for moving from the first weights, which TRL calls beta. Default: 0.0."""
    optimizer: Literal["adamw", "lamb", "muon", "sgd"] | None
    """muon updates the hidden matrices, and leaves the rest to AdamW. Default: adamw."""
    max_lr: float | None
    """Peak learning rate, also spelled --lr. Default: 3e-3 for AdamW and 6e-3 for Muon, both less above a
    width of 128; 1e-2 for LAMB; 0.3 for SGD; a tenth of these with --init but no --lora; a further tenth for
    DPO, and a third for GRPO."""
    min_lr: float | None
    """Learning rate at the last step. Default: a tenth of --max-lr."""
    warmup: int | None
    """Steps of linear warm-up. Default: a twentieth of --steps, at least 5."""
    schedule: Literal["cosine", "wsd", "constant"] | None
    """After warm-up. wsd stays at the peak and then falls linearly. Default: cosine."""
    decay_fraction: float | None
    """The share of --steps over which wsd falls. Default: 0.6."""
    wd: float | None
    """Decoupled weight decay, on matrices only. Default: 0.1; 0.0001 under --rule eqprop."""
    clip: float | None
    """Largest global gradient norm; 0 for no clipping. Default: 1.0."""
    betas: Sequence[float] | None
    """Decay of the two moments in AdamW and LAMB. Default: 0.9 0.99."""
    adam_eps: float | None
    """Added to the root of the second moment in AdamW and LAMB. Default: 1e-08."""
    momentum: float | None
    """For Muon and SGD. Default: 0.9 for Muon, 0 for SGD."""
    bias_correction: Literal["moments", "lr", "none"] | None
    """What LAMB corrects: the moments (optax, timm, apex), the learning rate (ColossalAI), or nothing.
    Default: moments."""
    ops: Literal["tuned", "reference", "portable"] | None
    """tuned is fast, reference is plain PyTorch, and portable has the same bits on any hardware. Default:
    tuned."""
    bf16: bool | None
    """Compute in bf16, with fp32 master weights. Default: where the hardware has it."""
    flash: bool | None
    """Fused attention. Default: where it is faster for the device and the shape."""
    compile: bool | None
    """Compile the blocks with torch.compile. Default: on a GPU, but not for conversations."""
    threads: int | None
    """Threads in each rank. Use cores by adding ranks instead. Default: 1."""
    device: Literal["auto", "cpu", "cuda"] | None
    """auto takes the GPUs if there are any. Default: auto."""
    ranks: int | None
    """Processes in all. Default: one for each GPU or core that the step can keep busy."""
    tp: int | None
    """Ranks that share out the slices of one model. Default: 1."""
    zero: Literal[0, 1, 2, 3] | None
    """What the data-parallel ranks shard: 1 the optimizer's state, 2 also the gradients, 3 also the weights.
    Default: 1."""
    recompute: bool | None
    """Recompute each block in the backward pass, to save memory."""
    shared_memory: bool | None
    """On one host, exchange through shared memory instead of Gloo. Default: on."""
    graphs: bool | None
    """On a GPU, replay the step as a CUDA graph, with small micro-batches side by side. Default: on."""
    timeout: float | None
    """Seconds to wait for a silent rank. Default: 600."""
    max_restarts: int | None
    """Times to continue from the last checkpoint after a rank dies or hangs. Default: 0."""
    log_every: int | None
    """Steps between printed lines. metrics.jsonl has every step. Default: a twentieth of --steps."""
    eval_every: int | None
    """Steps between validations; 0 for only the last. Default: 250."""
    eval_batches: int | None
    """Batches in each validation, spread over the split; 0 for all of it. The last always takes all. Default:
    20; 8 under --rule eqprop."""
    save_every: int | None
    """Steps between checkpoints; 0 for only the last. Default: every five minutes."""
    keep: int | None
    """Checkpoints to keep. Default: 3."""
    keep_every: int | None
    """Also save every this many steps, and keep those checkpoints for good. Default: 0."""
    ckpt: Location | None
    """Folder or .safetensors file for the best model. Default: best/ in the run folder."""
    tensorboard: bool | None
    """Also log to TensorBoard, in the run folder."""
    wandb: str | None
    """Also log to this Weights & Biases project."""
    rotary: bool | None
    """Rotate queries and keys by their positions, instead of learning a table of positions."""
    gated: bool | None
    """A SwiGLU layer 8/3 × --dim wide, instead of a GELU layer 4 × --dim wide."""
    qk_gain: float | None
    """Multiplies attention's scores, which QK-norm otherwise keeps within ± the root of a head's width.
    Default: 1.0."""
    embed_std: float | None
    """Standard deviation of the first embeddings. Default: 1.0."""
    solver: Literal["anderson", "euler"] | None
    """anderson is the fast step, and falls back to Euler for a sequence that does not converge. euler is the
    reference recipe. Default: anderson."""
    leak: float | None
    """Extra pull c of the state towards zero, in the force x - (1 + c) z + G(z). Default: 1.0."""
    eps: float | None
    """Size of an Euler step. Default: 0.1."""
    t1: int | None
    """Euler steps of the free phase. Evaluation and sampling always take these. Default: 150."""
    t1max: int | None
    """Euler: a sequence that has not settled after --t1 steps goes on, up to this many in all. Default:
    300."""
    res_est: float | None
    """Euler: the residual at which a sequence has settled. Default: 0.0001."""
    holo: int | None
    """Nudged copies: 0 is plain one-sided eqprop, 2 a real pair, 3 or more a circle of complex nudges.
    Default: 2."""
    hr: float | None
    """Strength of the nudge when --holo is 2 or more. Default: 0.02."""
    beta: float | None
    """Strength of the nudge when --holo is 0. Default: 0.02."""
    t2: int | None
    """Euler: nudged steps when --holo or --t2sel is 0. Default: 20."""
    t2sel: int | None
    """Euler: nudged steps, of which each sequence keeps its steadiest estimate. 0 takes --t2 steps and keeps
    the last. Default: 40."""
    correction: bool | None
    """Cancel the antisymmetric part of the Jacobian while nudging. Without this the gradient is wrong.
    Default: on."""
    track: bool | None
    """Euler, --holo 2: take the correction at the midpoint of the pair, not at the free state. Default:
    on."""
    corr_every: int | None
    """Euler: nudged steps between refreshes of the correction. Default: 1."""
    holofast: bool | None
    """Euler, --holo 2: compute one copy's correction and negate it for the other, as Anderson does."""
    sdpa: bool | None
    """Use fused attention in the training passes that need no derivative."""
    free_tol: float | None
    """Anderson: the free phase ends when the force is this fraction of the state. Default: 0.002."""
    free_iters: int | None
    """Anderson: free iterations before a sequence falls back to Euler. Default: 60."""
    nudge_tol: float | None
    """Anderson: the nudged phase ends when the force is this fraction of the nudge. Default: 0.03."""
    nudge_iters: int | None
    """Anderson: nudged iterations before a sequence falls back to Euler. Default: 40."""
    damping: float | None
    """Anderson: size of a plain step, as a fraction of the one that would be exact without the block.
    Default: 0.8."""
    memory: int | None
    """Anderson: how many past steps it mixes. Default: 3."""
    warm_start: bool | None
    """Anderson: start a pair's second copy from the first one's mirror image, and let each solve hand on the
    step that it has computed but not yet checked. Default: on."""
    tf32: bool | None
    """Anderson, on a GPU: use TF32 in the free phase and the correction, if their tolerances allow it.
    Default: on."""
    jacreg: float | None
    """First and least weight of the penalty on the block's Jacobian. 0 turns it off. Default: 0.1."""
    jacreg_max: float | None
    """Most that the controller may raise that weight to. Default: 32.0."""
    res_target: float | None
    """The controller raises the weight while the residual after --t1 Euler steps is above this. Default:
    0.0015."""
    res_every: int | None
    """Steps between measurements of that residual. 0 turns them and the controller off. Default: 10."""
    resreg: float | None
    """Weight of the penalty on the squared residual after --t1 Euler steps. It makes every sequence take
    those steps, under either solver. Default: 0.0."""
    reg_delay: float | None
    """The step at which both penalties start; 1e9 is never. Default: 0."""
    res_gate: float | None
    """A sequence whose residual is above this contributes only its penalties. 0 turns the gate off. Default:
    0.0."""
    cosine_every: int | None
    """Steps between measurements of the gradient's cosine with the exact one; 0 for none. Changes no bit.
    Default: 0."""
    lr: float | None
    """Peak learning rate, also spelled --lr. Default: 3e-3 for AdamW and 6e-3 for Muon, both less above a
    width of 128; 1e-2 for LAMB; 0.3 for SGD; a tenth of these with --init but no --lora; a further tenth for
    DPO, and a third for GRPO."""


class SamplingFlags(TypedDict, total=False):
    tokens: int
    """The most tokens to write. The model's stop tokens end it sooner. Default: 256."""
    temperature: float
    """Divides the logits; 0 always takes the likeliest token. Default: 0.8."""
    top_k: int
    """Draw from this many of the likeliest tokens; 0 for all. Default: 0."""
    top_p: float
    """Draw from the fewest likeliest tokens whose probabilities add up to this. Default: 1.0."""
    seed: int
    """The same seed gives the same text. Default: 0."""
