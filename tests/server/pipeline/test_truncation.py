import asyncio
import random

import pytest

from ferrule.parsers import Call
from ferrule.server.pipeline.truncation import truncate_conversation
from ferrule.templates import Conversation, Message

MAX_SIZE = 10_000
SYSTEM = Message("system", "Be brief.")


def measure_size(messages):
    return sum(len(message.content) + 20 for message in messages)


def truncate_messages(messages):
    """Return the retained messages, and the number of `fits_in_context` calls."""
    renders = []

    async def fits_in_context(conversation):
        renders.append(conversation)
        return measure_size(conversation.messages) <= MAX_SIZE

    return asyncio.run(
        truncate_conversation(Conversation(messages), fits_in_context)
    ).messages, len(renders)


def build_tool_step(number, rng):
    call = Call("read", {"page": number}, f"call{number}")
    result = Message("tool", "x" * rng.randint(10, 400), call_id=call.id)
    return [Message("assistant", calls=(call,)), result]


def build_turn(number, rng):
    return [
        Message("user", f"question {number}"),
        *build_tool_step(number, rng),
        Message("assistant", "ok"),
    ]


def test_truncation_long_conversation_drops_whole_turns_in_at_most_12_renders():
    rng = random.Random(0)
    messages = [SYSTEM, *(message for n in range(1000) for message in build_turn(n, rng))]
    retained, renders = truncate_messages(messages)
    assert retained == [SYSTEM, *messages[1 - len(retained) :]]
    assert retained[1].role == "user"
    assert MAX_SIZE / 2 < measure_size(retained) <= MAX_SIZE
    assert renders <= 12


def test_truncation_long_turn_keeps_question_and_call_result_pairs():
    rng = random.Random(0)
    task = Message("user", "Read every page.")
    messages = [
        SYSTEM,
        *build_turn(0, rng),
        task,
        *(m for n in range(200) for m in build_tool_step(n, rng)),
    ]
    retained, _ = truncate_messages(messages)
    assert retained == [SYSTEM, task, *messages[2 - len(retained) :]]
    assert retained[2].calls
    assert MAX_SIZE / 2 < measure_size(retained) <= MAX_SIZE


def test_truncation_user_text_after_result_keeps_result_and_task():
    rng = random.Random(0)
    task, follow_up = Message("user", "Read every page."), Message("user", "Mind the time.")
    messages = [
        SYSTEM,
        task,
        *(m for n in range(200) for m in (*build_tool_step(n, rng), follow_up)),
    ]
    retained, _ = truncate_messages(messages)
    assert retained == [SYSTEM, task, *messages[2 - len(retained) :]]
    assert retained[2].calls
    assert MAX_SIZE / 2 < measure_size(retained) <= MAX_SIZE


@pytest.mark.parametrize("build_messages", [build_turn, build_tool_step])
def test_truncation_growing_conversation_usually_keeps_prefix(build_messages):
    rng = random.Random(1)
    messages, previous, num_prefix_changes = [SYSTEM, Message("user", "Begin.")], [], 0
    for number in range(400):
        messages += build_messages(number, rng)
        retained, _ = truncate_messages(messages)
        assert measure_size(retained) <= MAX_SIZE
        num_prefix_changes += retained[: len(previous)] != previous
        previous = retained
    assert 0 < num_prefix_changes < 400 / 5


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_truncation_oversized_single_message_is_unchanged(role):
    messages = [Message(role, "x" * 2 * MAX_SIZE)]
    assert truncate_messages(messages)[0] == messages


def test_truncation_consecutive_user_messages_within_limit_are_retained():
    document, question = Message("user", "x" * 500), Message("user", "Sum that up.")
    old = [Message("user", "x" * MAX_SIZE), Message("assistant", "ok")]
    assert truncate_messages([*old, document, question])[0] == [document, question]
