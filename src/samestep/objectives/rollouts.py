"""A policy's completions of prompts, and their rewards. Each depends on the weights, a seed and its index alone."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from samestep.data.tokenizer import Tokenizer
from samestep.generate.batch import Completion, completions, generate
from samestep.generate.config import SamplingConfig
from samestep.generate.corpus import Example, Prompts
from samestep.mesh.tree import split_evenly
from samestep.objectives.policy import Policy, Totals, total
from samestep.objectives.rewards import Answer, Question, RewardError, Rewards, Scores, sum_of

Pick = tuple[Prompts, int]  # a source, and an index into it


@dataclass(frozen=True)
class Group:
    """The completions of one prompt."""

    example: Example
    completions: list[Completion]
    texts: list[str]
    answer: Answer

    @functools.cached_property
    def rewards(self) -> Scores:
        return sum_of(self.answer.scores)


@dataclass
class Rollouts:
    policy: Policy
    rewards: Rewards
    tokenizer: Tokenizer

    def groups(
        self, picks: Sequence[Pick], size: int, sampling: SamplingConfig, steps_taken: int
    ) -> list[Group]:
        """Collective: `size` completions of each prompt, with their rewards, on every rank."""
        examples = [source.example(index) for source, index in picks]
        drawn = self.policy.share_out(
            range(len(examples)), functools.partial(self._draw, examples, size, sampling)
        )
        written = [[Completion(**each) for each in group] for group in drawn]
        texts = [
            [example.ending.text_before(each.ids, example.ids, self.tokenizer) for each in group]
            for example, group in zip(examples, written, strict=True)
        ]
        columns = list(dict.fromkeys(name for source, _ in picks for name in source.stream.columns))
        questions = [_question(*each, columns) for each in zip(examples, written, texts, strict=True)]
        answers = self._answer(questions, steps_taken)
        return [Group(*each) for each in zip(examples, written, texts, answers, strict=True)]

    def _draw(
        self, examples: list[Example], size: int, sampling: SamplingConfig, mine: Sequence[int]
    ) -> list[list[dict[str, Any]]]:
        """A model that rounds by the batch takes one prompt at a time, so that its batches are the same on any rank."""
        policy, tokenizer, spec = self.policy, self.tokenizer, self.policy.spec
        together = spec.ignores_neighbours(policy.model)

        def write(numbers: Sequence[int]) -> list[Completion]:
            rows = [examples[number] for number in numbers for _ in range(size)]

            def ends(row: int, ids: Sequence[int]) -> bool:
                return len(rows[row].ids) + len(ids) >= spec.seq or rows[row].ending.is_reached(
                    ids, tokenizer
                )

            tokens = generate(
                spec,
                policy.model,
                [each.ids for each in rows],
                sampling,
                tokenizer.vocab_size,
                ends=ends,
                first_row=numbers[0] * size,
                slots=None if together else size,
                each_pass=policy.one_pass,
            )
            return list(completions(tokens, len(rows)))

        batches = [mine] if together and mine else [[number] for number in mine]
        written = [asdict(each) for batch in batches for each in write(batch)]
        return [written[start : start + size] for start in range(0, len(written), size)]

    def _answer(self, questions: list[Question], steps_taken: int) -> list[Answer]:
        """Each rank asks a share of the questions. If a reward fails on one, all raise its error."""
        world = self.policy.mesh.world
        mine = questions[slice(*split_evenly(len(questions), world.size)[world.index])]
        try:
            outcome: Any = [asdict(each) for each in self.rewards.answer(mine, steps_taken)]
        except RewardError as error:
            outcome = str(error)
        outcomes = world.gather_json(outcome)
        if failures := [each for each in outcomes if isinstance(each, str)]:
            raise RewardError(failures[0])
        return [Answer(**each) for theirs in outcomes for each in theirs]

    def measure(self, source: Prompts, chosen: np.ndarray, sampling: SamplingConfig) -> Totals:
        """Collective: one completion of each prompt. Its loss is the negative reward, so that lower is better."""
        totals = figures_of(
            self.groups([(source, int(index)) for index in chosen], 1, sampling, steps_taken=0)
        )
        reward, count = totals["reward"]
        return {"loss": (0 - reward, count), **totals}


def _question(example: Example, written: list[Completion], texts: list[str], columns: list[str]) -> Question:
    """As in TRL, a completion has its prompt's form: a text, or a list of messages."""
    is_text, count = isinstance(example.prompt, str), len(written)
    arguments: dict[str, Any] = {name: [example.columns.get(name)] * count for name in columns} | {
        "prompts": [example.prompt] * count,
        "completions": [text if is_text else [{"role": "assistant", "content": text}] for text in texts],
        "completion_ids": [each.ids for each in written],
    }
    return Question(example.where, arguments)


def figures_of(groups: Sequence[Group]) -> Totals:
    """The reward, each function's own if there are several, and the length in tokens."""
    scores = {"reward": [score for group in groups for score in group.rewards]}
    if len(names := groups[0].answer.scores) > 1:
        scores |= {
            f"reward/{name}": [s for group in groups for s in group.answer.scores[name]] for name in names
        }
    totals = {
        name: total([score for score in values if score is not None]) for name, values in scores.items()
    }
    return totals | {
        "completion_length": total([len(each.ids) for group in groups for each in group.completions])
    }
