from fixed_inductor.patterns import Facts, Match, Op, Rule, Verdict, ops
from fixed_inductor.patterns.rules.stray_lanes.overruns import judge_access
from fixed_inductor.patterns.rules.stray_lanes.reductions import judge_reduction

_ACCESSES = (ops.LOAD, ops.STORE, ops.ATOMIC)


class StrayLanes(Rule):
    """The lanes of a Triton block that lie past the end of the data count in a reduction, or reach memory.

    A block's size is a power of two, so tests at such widths pass. A masked load pads with zeros, but they do not stay
    zeros:

    ```python
    x = tl.load(x_ptr + lanes, mask=lanes < width, other=0.0)
    gap = x - tl.sum(x) / width
    variance = tl.sum(gap * gap) / width  # Each stray lane adds the square of the mean.
    ```

    **Repair.** The reduction gets its neutral value in those lanes. A load or a store that passes the end of a row or
    a tensor gets the mask that the kernel has for the same lanes elsewhere, if that hides exactly the stray ones, and
    is reported otherwise. So is a maximum over padding of 0, which is right if the data is never negative;
    a sum that the kernel or the graph adds a term to, which may correct it; a sum of the `other` that a load asks for;
    and a store that may be meant to fill the padding around a view.

    **Left alone.** A block that divides the size under every configuration; padding that a factor of 0 or a `where`
    removes; a sum that is corrected for the number of stray lanes; zeros on both sides, as around a convolution; a
    maximum that only shifts an exponent, or that has a floor; padding that is stored or averaged on purpose; a load
    that stays in the storage around a view, to read neighbours or lanes that it discards.
    """

    name = "stray-lanes"
    advice = "mask the access, or reduce tl.where(mask, value, neutral)"
    kernel_pattern = Op((*_ACCESSES, ops.SUM, ops.CUMSUM, ops.AMAX, ops.AMIN))

    def judge_kernel(self, match: Match, facts: Facts) -> Verdict:
        return judge_access(match.root) if match.root.op in _ACCESSES else judge_reduction(match.root)
