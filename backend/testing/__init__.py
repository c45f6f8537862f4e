"""Checks for the tests of a rule. Every built-in rule goes through them. See docs/writing-rules.md."""

from fixed_inductor.testing.assertions import assert_left_alone, assert_repaired, snapshot
from fixed_inductor.testing.contract import assert_keeps_contract

__all__ = ["assert_keeps_contract", "assert_left_alone", "assert_repaired", "snapshot"]
