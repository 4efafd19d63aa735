"""A function whose global is an unresolved lazy import when it is serialized."""

lazy from fractions import Fraction


def count_parts(value):
    return Fraction(value).denominator
