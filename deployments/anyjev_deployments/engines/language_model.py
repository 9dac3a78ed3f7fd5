"""What the two real engines share: the model's files, its prompts, and reading shards through them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence

from transformers import AutoConfig, AutoTokenizer

from anyjev_core.canonical import canonical
from anyjev_core.errors import SetupError
from anyjev_core.identity import ModelIdentity
from anyjev_core.questions import Choice, Noul, Question
from anyjev_core.readout import answer_mass
from anyjev_deployments.engines.checkpoint import fetch
from anyjev_deployments.prompts.builder import Prompt, PromptBuilder
from anyjev_deployments.settings import ModelSettings
from anyjev_deployments.shards import ModelCard, Outcome, Reading, Shard

_DEFAULT_MAX_PROMPT_TOKENS = 32_768
_PLAIN_STATE = "The cat sleeps."
_PLAIN_QUESTIONS: tuple[Question, ...] = (
    Choice(instructions="Who sleeps?", criteria={"a cat": None, "a dog": None}),
    Noul(instructions="Is this about a cat?"),
)


class LanguageModelEngine(ABC):
    card: ModelCard

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.checkpoint = fetch(settings.model, settings.revision)
        self.config = AutoConfig.from_pretrained(self.checkpoint.folder)
        if getattr(self.config, "is_encoder_decoder", False):
            raise SetupError(f"{settings.model} is an encoder-decoder; use a decoder-only chat model")
        context = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        room = context - 1 if context else None  # The answer takes the last position.
        if room and (settings.max_prompt_tokens or 0) > room:
            raise SetupError(f"max_prompt_tokens is above the {room} that {settings.model} can read")
        self.max_prompt_tokens = settings.max_prompt_tokens or min(
            room or _DEFAULT_MAX_PROMPT_TOKENS, _DEFAULT_MAX_PROMPT_TOKENS
        )
        tokenizer = AutoTokenizer.from_pretrained(self.checkpoint.folder)
        self.prompts = PromptBuilder(tokenizer, self.max_prompt_tokens)

    def make_card(self, dtype: object, quantization: str | None, batch_tokens: int, on_gpu: bool) -> ModelCard:
        identity = ModelIdentity(
            model=self.settings.model,
            revision=self.checkpoint.revision,
            dtype=str(dtype).removeprefix("torch."),
            quantization=quantization,
            prompt_version=self.prompts.wording.version,
        )
        return ModelCard(identity, self.max_prompt_tokens, batch_tokens, parallel_shards=2 if on_gpu else 1)

    async def start(self) -> None:
        """Refuse a model that does not begin its reply with a label, even for the plainest questions."""
        for question in map(canonical, _PLAIN_QUESTIONS):
            (outcome,) = await self.read([Shard(_PLAIN_STATE, question, rotation=1)])
            if not isinstance(outcome, Reading):
                raise SetupError(f"{self.settings.model} cannot read a short question: {outcome}")
            if not (mass := float(answer_mass(outcome.logprobs))) >= self.settings.min_answer_mass:
                raise SetupError(
                    f"{self.settings.model} puts {mass:.3f} of its probability on the labels of a plain "
                    f"{question.kind} question, under min_answer_mass ({self.settings.min_answer_mass}); "
                    "it may not be instruction-tuned, or it may insist on thinking first"
                )

    async def read(self, shards: Sequence[Shard]) -> list[Outcome]:
        built = await asyncio.to_thread(self.prompts.build_all, shards)
        outcomes = iter(await self.score([prompt for prompt in built if isinstance(prompt, Prompt)]))
        return [next(outcomes) if isinstance(item, Prompt) else item for item in built]

    async def check_fit(self, shards: Sequence[Shard]) -> None:
        await asyncio.to_thread(lambda: [len(self.prompts.build(shard)) for shard in shards])

    @abstractmethod
    async def score(self, prompts: Sequence[Prompt]) -> list[Outcome]: ...
