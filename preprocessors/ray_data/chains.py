"""Take a `Chain` apart."""

from collections.abc import Iterable
from typing import Any

from ray.data import Preprocessor
from ray.data.preprocessor import SerializablePreprocessorBase
from ray.data.preprocessors import Chain


def members_of(preprocessor: Any) -> list[Any]:
    """The members of a Chain and of those within it, in order. Anything else is its own only member."""
    if not isinstance(preprocessor, Chain):
        return [preprocessor]
    may_defer = isinstance(preprocessor, SerializablePreprocessorBase)  # Older ones do not, and pickle no lambda.
    if may_defer and preprocessor.fit_status() == Preprocessor.FitStatus.FITTED:
        preprocessor.serialize()  # completes a fit that Ray has put off
    return [member for inner in preprocessor.preprocessors for member in members_of(inner)]


def needs_fitting(preprocessor: Preprocessor) -> bool:
    return preprocessor.fit_status() in (Preprocessor.FitStatus.NOT_FITTED, Preprocessor.FitStatus.PARTIALLY_FITTED)


def declared_columns(member: Preprocessor) -> set[str] | None:
    """Those that it reads or writes. None if it does not say, so that it may use any column, or drop rows."""
    read, written = member.get_input_columns(), member.get_output_columns()
    return {*read, *written} if read and written else None


def lacks_input(member: Preprocessor, columns: Iterable[str]) -> bool:
    """Whether data with these columns has none that it reads, as unlabelled data has none for a LabelEncoder."""
    return declared_columns(member) is not None and set(columns).isdisjoint(member.get_input_columns())


def may_use(member: Preprocessor, columns: Iterable[str]) -> bool:
    declared = declared_columns(member)
    return declared is None or not declared.isdisjoint(columns)
