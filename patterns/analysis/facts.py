"""The questions that a rule may ask."""

from fixed_inductor.patterns.analysis import (
    bounds,
    constants,
    exactness,
    exponents,
    failures,
    probes,
    products,
    ranges,
    samples,
)
from fixed_inductor.patterns.analysis.intervals import Range
from fixed_inductor.patterns.value import Value


class Facts:
    """Asking changes nothing. Each answer is stored with the value's program, until an edit outdates it."""

    @staticmethod
    def range(value: Value) -> Range:
        """What the elements can be, in any call."""
        return ranges.range_of(value, False)

    @staticmethod
    def sampled_range(value: Value) -> Range:
        """What the elements can be, at the sizes and Python scalars of the call being compiled."""
        return ranges.range_of(value, True)

    literal = staticmethod(constants.literal)
    is_exact = staticmethod(exactness.is_exact)
    reduced_count = staticmethod(ranges.reduced_count)
    product = staticmethod(products.product)

    reaches_a_result = staticmethod(failures.reaches_a_result)
    failure_in = staticmethod(failures.failure_in)
    is_checked = staticmethod(failures.is_checked)
    is_absorbed = staticmethod(failures.is_absorbed)
    is_handled = staticmethod(failures.is_handled)

    sample = staticmethod(samples.sample)
    sampled_value = staticmethod(samples.sampled_value)
    sampled_scale = staticmethod(samples.sampled_scale)
    exponential_range = staticmethod(exponents.exponential_range)
    looks_like_mask = staticmethod(samples.looks_like_mask)

    may_wrap = staticmethod(ranges.may_wrap)
    has_one_term = staticmethod(exactness.has_one_term)
    turns = staticmethod(ranges.turns)
    increment = staticmethod(ranges.increment)
    probe = staticmethod(probes.probe)
    stays_below = staticmethod(bounds.stays_below)
    guard_against_wrap = staticmethod(bounds.guard_against_wrap)


#: What `Rule.judge` is given. A helper outside the rule's class may use it directly.
facts = Facts()
