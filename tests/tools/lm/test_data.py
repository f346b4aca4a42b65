"""From files to packed rows."""

import gzip
import json
from pathlib import Path

import instep
from tools.lm.parts import END, START, TEMPLATE, needs_keras_hub, sentences, tokenizer_of, write_lines, write_model

import numpy as np
import pytest

pytestmark = needs_keras_hub


def prepared(*files, length=64, template=TEMPLATE, **flags):
    """Each training document as (its text, the text that is learned), what was said, and the counts."""
    from instep.tools.hub.families import architecture_of
    from instep.tools.hub.source import Source
    from instep.tools.lm import config, corpus, packing, tokenizer

    source, said = Source(write_model("model", template=template)), []
    settings = config.Config("model", list(files), ".", **{"eval_share": 0.0} | flags)
    words = tokenizer.Tokenizer(source, settings.chat_template)
    facts = corpus.Corpus(settings, architecture_of(source), words, length, said.append).prepare()
    found, decode = [], lambda ids: tokenizer_of("model").decode(ids.tolist(), skip_special_tokens=False)
    for x, y in packing.Batches(Path("tokens/train.bin"), length, 3, facts["identity"], 0).dataset:
        for ids, positions, labels in zip(x["token_ids"], x["positions"], y, strict=True):
            assert (labels[positions < 0] == -1).all()
            for places in np.split(np.flatnonzero(positions >= 0), np.flatnonzero(positions == 0))[1:]:
                assert positions[places].tolist() == list(range(len(places))) and labels[places[-1]] == -1
                learned = places[labels[places] >= 0]
                assert labels[learned].tolist() == ids[learned + 1].tolist()
                found.append((decode(ids[places]), decode(labels[learned])))
    return sorted(found), " ".join(said), facts


def texts(*files, **flags):
    return [text.removesuffix(END) for text, _ in prepared(*files, **flags)[0]]


def test_each_document_is_in_one_row_once_and_rows_are_nearly_full(monkeypatch):
    monkeypatch.setattr("instep.tools.lm.packing._WINDOW", 1000)
    found, _, facts = prepared(write_lines("a.jsonl", [{"text": own, "id": 1} for own in sentences(200)]))
    assert [text for text, _ in found] == sorted(own + END for own in sentences(200))
    tokens = sum(len(tokenizer_of("model").encode(own).ids) + 1 for own in sentences(200))
    assert facts["train"]["tokens"] == tokens > 0.85 * 64 * facts["train"]["rows"]


def test_only_answers_are_learned():
    chat = [("system", "the owl"), ("user", "the cat"), ("assistant", "the cat"), ("user", "fox"), ("assistant", "é")]
    chat = [{"role": role, "content": content} for role, content in chat]
    rows = [{"prompt": "the cat", "completion": " sees"}, {"prompt": "the ca", "completion": "t"}, {"messages": chat}]
    rows.append({"prompt": chat[:4], "completion": chat[4:]})
    rendered = "".join(f"{START}{own['role']}\n{own['content']}{END}\n" for own in chat)
    assert prepared(write_lines("a.jsonl", rows))[0] == [
        (rendered, f"the cat{END}é{END}"),
        (rendered, f"é{END}"),
        (f"the cat sees{END}", f" sees{END}"),
        (f"the cat{END}", f"t{END}"),
    ]


def test_answers_are_found_under_a_template_that_writes_the_last_one_otherwise():
    template = TEMPLATE.replace(
        "{{ m.content }}", "{% generation %}{{ '~' * loop.last + m.content }}{% endgeneration %}"
    )
    template = template.replace("'~' * loop.last", "'~' * (loop.last and m.role == 'assistant')")
    chat = [{"role": role, "content": "cat"} for role in ("user", "assistant") * 2]
    assert prepared(write_lines("a.jsonl", [{"messages": chat}]), template=template)[0][0][1] == f"cat{END}~cat{END}"


def test_a_model_without_a_template_gets_a_plain_one():
    chat = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]
    found, said, _ = prepared(write_lines("a.jsonl", [{"messages": chat}]), template=None)
    assert found == [(f"User:\ncat\nAssistant:\ndog{END}\n", f"dog{END}")] and "no chat template" in said


def test_a_template_cannot_reach_python():
    chat = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]
    with pytest.raises(instep.InputError, match=r"a.jsonl, line 1 does not suit the chat template .*unsafe"):
        prepared(write_lines("a.jsonl", [{"messages": chat}]), template="{{ messages.__class__.__mro__ }}")


def test_a_text_files_documents():
    Path("lines.txt").write_bytes("\ufeff\r\nthe cat\r\nthe café\r\n\r\n".encode())
    Path("prose.txt").write_text("the cat\nsees\n \nthe dog")
    assert texts("lines.txt") == ["the café", "the cat"]
    assert texts("prose.txt") == ["the cat\nsees", "the dog"]
    assert "Each paragraph of prose.txt is a document" in prepared("prose.txt")[1]
    assert texts("prose.txt", documents="line") == ["sees", "the cat", "the dog"]
    assert texts("prose.txt", documents="file") == ["the cat\nsees\n \nthe dog"]


def test_a_folder_and_what_is_left_out_of_it():
    Path("data/deep").mkdir(parents=True)
    Path("data/deep/a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "cat"}\n\n{"text": " "}\n'))
    Path("data/b.txt").write_text('{"text": "dog"}')
    Path("data/c.png").write_bytes(b"\x89PNG")
    found, said, _ = prepared("data")
    assert [text for text, _ in found] == [f"cat{END}", f"dog{END}"]
    assert (
        "data/c.png are left out" in said
        and "1 empty text(s) are left out, the first at data/deep/a.jsonl.gz, line 3" in said
    )


def test_pieces_of_a_long_text_learn_each_token_once():
    Path("a.txt").write_text(text := " ".join(f"{letter}{letter}" for letter in "qzxvbjkmQZXVBJKM"))
    found, said, _ = prepared("a.txt", length=8, split_long=True)
    assert sorted("".join(learned for _, learned in found)) == sorted(text[1:] + END) and "a.txt, line 1" in said


def test_held_out_documents_are_not_trained_on():
    write_lines("a.jsonl", [{"text": f"cat {number}"} for number in range(40)])
    found, _, facts = prepared("a.jsonl", eval_share=None)
    assert {f"cat {number}{END}" for number in range(40)} - dict(found).keys() == {f"cat 9{END}", f"cat 29{END}"}
    assert facts["held_out"]["documents"] == 2


def test_tokens_are_made_again_when_a_file_changes():
    assert texts(write_lines("a.jsonl", [{"text": "cat"}])) == ["cat"]
    made = Path("tokens/train.bin").stat().st_mtime_ns
    assert texts("a.jsonl") == ["cat"] and Path("tokens/train.bin").stat().st_mtime_ns == made
    assert texts(write_lines("a.jsonl", [{"text": "dog"}])) == ["dog"]


def test_a_tokenizers_own_truncation_is_off():
    from instep.tools.hub.source import Source
    from instep.tools.lm import documents, tokenizer

    expected = (words := tokenizer_of(write_model("model"))).encode("the cat sees the dog").ids
    words.enable_truncation(2)
    words.save("model/tokenizer.json")
    ((ids, _),) = tokenizer.Tokenizer(Source("model")).encode([documents.Document("", "the cat sees the dog")])
    assert ids.tolist() == [*expected, 0]


@pytest.mark.parametrize(
    "line, message",
    [
        (b'{"text": "cat"', "is not JSON"),
        (b'"cat"', "holds no JSON object"),
        (b"[", "begins a JSON list"),
        (b'{"messages": [{"role": "Assistant", "content": "cat"}]}', 'message 1 has the role "Assistant"'),
        (b'{"body": "cat"}', r'has the keys \["body"\]'),
        (b'{"prompt": "cat", "completion": null}', 'has null as its "completion"'),
        (b'{"text": 3}', 'has a "text" that is not text'),
        (b'{"text": "a", "prompt": "b", "completion": "c"}', "has both"),
        (b'{"text": "caf\xe9"}', "is not UTF-8"),
        (b'{"text": "\\ud83d"}', "has half of a character"),
        (b'{"messages": [{"role": "user", "content": "cat"}]}', 'has no message with the role "assistant"'),
        (b'{"messages": [{"from": "gpt", "value": "cat"}]}', 'message 1 needs a "role"'),
        (json.dumps({"text": "q" * 64}).encode(), "is a document of 65 tokens .* context is 64. .*--split-long"),
    ],
)
def test_a_bad_line_is_named(line, message):
    Path("a.jsonl").write_bytes(b'{"text": "cat"}\n\n' + line)
    with pytest.raises(instep.InputError, match=f"a.jsonl, line 3:? {message}"):
        prepared("a.jsonl")


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", b" \n\n", "is empty"),
        ("a.jsonl", b"", "is empty"),
        ("a.jsonl", b'{"text": ""}', "has only empty texts"),
        ("a.txt", "cat".encode("utf-16"), "line 1 is not UTF-8"),
        ("a.txt.gz", gzip.compress(b"cat\n" * 99, mtime=0)[:-9], "cannot be read"),
        ("a.csv", b"text\ncat\n", "is a table"),
    ],
)
def test_a_bad_file_is_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(instep.InputError, match=f"{name},? {message}"):
        prepared(write_lines("good.jsonl", [{"text": "cat"}]), name)
