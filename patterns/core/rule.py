"""What a rule is."""

from typing import ClassVar


class Rule:
    """One kind of defect. The class's docstring is the rule's documentation."""

    name: ClassVar[str]
    advice: ClassVar[str]
    opt_in: ClassVar[bool] = False
