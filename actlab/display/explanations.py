"""`explain` in the terminal."""

from collections.abc import Sequence

from actlab.analysis.explanations import SETTINGS, Explanation
from actlab.display.console import Screen

_KEY = (
    "A fault means that the network won't learn as it stands, with SGD; Adam can make up for small signals and "
    "gradients. A warning means that it will start slowly, learn less, or leave a part unused."
)


def show_kinds(screen: Screen, explanations: Sequence[Explanation]) -> None:
    for setting, heading in SETTINGS.items():
        screen.line((heading, "bold"))
        screen.paragraph(", ".join(each.kind for each in explanations if each.setting == setting), indent=2)
        screen.line()
    screen.paragraph(_KEY)
    screen.line("For one of them: ", (f"actlab explain {explanations[0].kind}", "cyan"))


def show_explanations(screen: Screen, explanations: Sequence[Explanation]) -> None:
    for number, each in enumerate(explanations):
        if number:
            screen.line()
        screen.line((each.kind, "bold"), (f" ({SETTINGS[each.setting][0].lower()}{SETTINGS[each.setting][1:]})", "dim"))
        screen.paragraph(each.meaning, indent=2)
        screen.paragraph(("What to do: ", "bold"), each.advice, indent=2, hang=2)
        screen.paragraph((f"When it is given: {each.when}", "dim"), indent=2, hang=2)
