"""Write the planner's cuts as the few rules of a LayoutMap."""

import collections
import re
from collections.abc import Iterator, Mapping

from instep.tools.planning.blueprint import Blueprint, Weight

Specs = tuple[str | None, ...]
_NUMBER = re.compile(r"\d+")


def rules_for(blueprint: Blueprint, dimensions: Mapping[Weight, int]) -> dict[str, Specs]:
    """Rules that match the weights in `dimensions` and no others, also when the model is made again."""
    specs = {w: tuple("model" if d == cut else None for d in range(len(w.slot.shape))) for w, cut in dimensions.items()}
    rules: dict[str, Specs] = {}
    refused: set[str] = set()
    covered: set[Weight] = set()
    for weight in (weight for weight in specs if weight not in covered):
        for rule in (rule for rule in _candidates(weight, blueprint.generated_names) if rule not in refused):
            search = re.compile(rule).search
            matched = [w for w in blueprint.weights if any(map(search, [w.path, *w.attributes]))]
            if all(specs.get(other) == specs[weight] for other in matched):
                rules[rule] = specs[weight]
                covered.update(matched)
                break
            refused.add(rule)
        else:
            rules[f"^{re.escape(weight.path)}$"] = specs[weight]
    return _merged(rules)


def _candidates(weight: Weight, generated: set[str]) -> Iterator[str]:
    """From the most general to the most exact. None has a name that Keras generated, since those change."""
    parts = weight.path.split("/")
    own = parts[max((index + 1 for index, part in enumerate(parts[:-1]) if part in generated), default=0) :]
    exact = [rf"(^|/){re.escape('/'.join(own))}$"] * (len(own) > 1) + [
        f"^{re.escape(path)}$" for path in weight.attributes[:1]
    ]
    for rule in exact:
        yield _NUMBER.sub(r"\\d+", rule)
    yield from exact


def _merged(rules: dict[str, Specs]) -> dict[str, Specs]:
    """One rule for those that differ only in their first number."""
    alike = collections.defaultdict(list)
    for rule, specs in rules.items():
        number = _NUMBER.search(rule)
        before, own, after = (rule[: number.start()], number[0], rule[number.end() :]) if number else (rule, "", "")
        alike[before, after, specs].append(own)
    return {
        f"{before}{f'({chr(124).join(own)})' if own[1:] else own[0]}{after}": specs
        for (before, after, specs), own in alike.items()
    }
