"""`generate`, which shows what a language model writes."""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from fedort.core.arguments import checked
from fedort.core.errors import InputError
from fedort.core.signature import Field
from fedort.data.text.padding import Tokens, as_dataset
from fedort.data.text.rows import written_out
from fedort.data.text.tokenizer import load_tokenizer
from fedort.engine.faults import run_error, trying_to
from fedort.engine.runtime import cpu_session, run_session
from fedort.evaluating.trained import Trained, exported
from fedort.store.pins import recorded_pins
from fedort.store.run import RoundChoice


@checked
def generate(
    model: Trained,
    prompts: Iterable[str],
    *,
    tokens: int = 40,
    round: RoundChoice = None,
    client: str | None = None,
) -> list[str]:
    """Each prompt's continuation by the likeliest tokens. Round 0 is a run's model before training.

    A model that was trained on responses answers the prompt. Each token takes a pass over all so far.
    """
    split, record = exported(model, round, client)
    schema, what = record.schema, record.prediction
    if not (what and what.kind == "tokens" and schema.tokenizer):
        raise InputError(
            f'{model}: only a model that was trained with loss = "next-token" and data.tokenizer writes text'
        )
    tokenizer, (proto, weights) = load_tokenizer(schema.tokenizer), split.with_inputs()
    pins = {pin.name: pin for pin in recorded_pins(proto, str(model))}
    with trying_to("load the model"):
        session = cpu_session(proto.SerializeToString(), threads=0)
    types = {
        x.name: x.type.removeprefix("tensor(")[:-1].replace("float", "float32") for x in session.get_inputs()
    }
    fixed = weights | {name: pin.array(1).astype(types[name]) for name, pin in pins.items() if name in types}
    inputs = tuple(
        Field(name, kind, record.shape or (None,)) for name, kind in types.items() if name not in fixed
    )

    def next_token(ids: list[int]) -> int:
        data = as_dataset(
            [Tokens(ids)], replace(schema, max_length=max(2, len(ids))), inputs, tokenizer.pad, ""
        )
        try:
            return int(
                np.argmax(run_session(session, fixed | dict(data.arrays), [what.output])[0][0, len(ids) - 1])
            )
        except Exception as error:  # ORT's errors share no narrower base
            raise run_error("the prompt", error) from None

    answers, is_chat = [], not schema.text and bool(schema.prompt or schema.messages or tokenizer.chat)
    for prompt in [prompts] if isinstance(prompts, str) else prompts:
        text, stops = prompt, [tokenizer.eos]
        if is_chat:
            whole, ((start, end),) = written_out([("user", prompt), ("assistant", "")], tokenizer)
            marks = [t for t in tokenizer.ids(whole[start:end], special=False) if not tokenizer.decode([t])]
            text, stops = whole[:start], [*stops, *marks]
        ids = ([] if is_chat and tokenizer.chat else tokenizer.frame[0]) + tokenizer.ids(
            text, special=False
        ) or [tokenizer.eos or 0]
        given = len(ids)
        while (
            len(ids) < min(given + tokens, inputs[0].shape[0] or 2**31)
            and (token := next_token(ids)) not in stops
        ):
            ids.append(token)
        answers.append(tokenizer.decode(ids[given:]))
    return answers
