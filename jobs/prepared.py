"""Queries that are built once.

Django takes ten times as long to build a small query as the database takes to answer it, and starting and
ending a job asks dozens. This is for those; write any other query in the usual way.
"""

import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache, wraps
from operator import itemgetter
from typing import Any, ParamSpec, TypeVar

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Expression, Field, Model, QuerySet
from django.db.models import query as querying
from django.db.models.utils import create_namedtuple_class

P = ParamSpec("P")
Row = TypeVar("Row")


def prepared(build: Callable[P, QuerySet[Any, Row]]) -> Callable[P, list[Row]]:
    """`build` is called once, with stand-ins. It may only compare columns with its arguments.

    They are positional. Each is a number, a string or a time, or for `__in` a list of numbers or strings.
    """

    @cache
    def statement() -> _Statement:
        return _Statement(build(*map(_Argument, range(build.__code__.co_argcount))))  # type: ignore[call-arg, arg-type]

    @wraps(build)
    def run(*arguments: P.args, **_: P.kwargs) -> list[Row]:
        return statement().run(arguments)

    return run


def first(rows: list[Row]) -> Row | None:
    return rows[0] if rows else None


def placeholders(count: int) -> str:
    """For between brackets. SQL has no empty list, but nothing equals NULL."""
    return ", ".join(["%s"] * count) or "NULL"


class _Argument(Expression):
    def __init__(self, position: int) -> None:
        super().__init__(output_field=Field())
        self.position = position

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        return "%s", [self]


class _Statement:
    def __init__(self, queryset: QuerySet[Any, Any]) -> None:
        self._compiler: Any = queryset.query.get_compiler(DEFAULT_DB_ALIAS)
        sql, self._parameters = self._compiler.as_sql()
        self._pieces = re.split("(?<!%)%s", sql)
        self._converters = self._compiler.get_converters([column for column, *_ in self._compiler.select])
        self._make_row = _row_maker(queryset, self._compiler)

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        connection = connections[DEFAULT_DB_ALIAS]
        sql, values = [self._pieces[0]], []
        for parameter, piece in zip(self._parameters, self._pieces[1:], strict=True):
            value = arguments[parameter.position] if isinstance(parameter, _Argument) else parameter
            if isinstance(value, datetime):
                value = connection.ops.adapt_datetimefield_value(value)
            several = value if isinstance(value, list) else [value]
            sql += placeholders(len(several)), piece
            values += several
        with connection.cursor() as cursor:
            cursor.execute("".join(sql), values)
            rows = cursor.fetchall()
        if self._converters:
            rows = self._compiler.apply_converters(rows, self._converters)
        return list(map(self._make_row, rows))


def _row_maker(queryset: Any, compiler: Any) -> Callable[[Sequence[Any]], Any]:
    makers: dict[type, Callable[[], Callable[[Sequence[Any]], Any]]] = {
        querying.ModelIterable: lambda: _model_maker(compiler),
        querying.ValuesListIterable: lambda: tuple,
        querying.FlatValuesListIterable: lambda: itemgetter(0),
        querying.NamedValuesListIterable: lambda: create_namedtuple_class(*queryset._fields)._make,
    }
    return makers[queryset._iterable_class]()


def _model_maker(compiler: Any) -> Callable[[Sequence[Any]], Model]:
    model, own = compiler.klass_info["model"], compiler.klass_info["select_fields"]
    columns = slice(own[0], own[-1] + 1)
    names = [column.target.attname for column, *_ in compiler.select[columns]]
    # The stubs describe a later Django.
    relations = querying.get_related_populators(compiler.klass_info, compiler.select, DEFAULT_DB_ALIAS)  # type: ignore[call-arg]

    def make(row: Sequence[Any]) -> Model:
        instance: Model = model.from_db(DEFAULT_DB_ALIAS, names, row[columns])
        for relation in relations:
            relation.populate(row, instance)
        for name, position in compiler.annotation_col_map.items():
            setattr(instance, name, row[position])
        return instance

    return make
