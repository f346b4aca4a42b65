"""The reference, as a process of its own. Each line of its input is a function's name and arguments, as JSON."""

import json
import sys
import traceback

import torch
import transformers


def make(folder, kind, settings):
    """Its weights are far from their first values, at which many mistakes would not show."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)


def load(name):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    assert not any(report[key] for key in ("missing_keys", "mismatched_keys", "error_msgs")), report
    return model.eval()


def logits(name, documents, file):
    """Of each document alone, one after another."""
    import numpy

    model = load(name)
    with torch.no_grad():
        numpy.save(file, torch.cat([model(torch.tensor([ids])).logits[0] for ids in documents]).numpy())


def ids(name, inputs):
    words = transformers.AutoTokenizer.from_pretrained(name)
    return [(words(own) if isinstance(own, str) else words.apply_chat_template(own))["input_ids"] for own in inputs]


def continued(name, prompt, count):
    words = transformers.AutoTokenizer.from_pretrained(name)
    given = words(prompt) if isinstance(prompt, str) else words.apply_chat_template(prompt, add_generation_prompt=True)
    made = load(name).generate(torch.tensor([given["input_ids"]]), max_new_tokens=count, do_sample=False)
    return words.decode(made[0, len(given["input_ids"]) :], skip_special_tokens=True)


def losses(name, documents, rates):
    """Of AdamW's steps on all the documents at once."""
    model, found = load(name), []
    decays = [
        {"params": [own for own in model.parameters() if (own.ndim > 1) == n], "weight_decay": n * 0.01} for n in (0, 1)
    ]
    optimizer = torch.optim.AdamW(decays)
    for rate in rates:
        nats = (model(torch.tensor([own]), labels=torch.tensor([own])).loss * (len(own) - 1) for own in documents)
        (loss := sum(nats) / sum(len(own) - 1 for own in documents)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = {"result": globals()[name](*arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
