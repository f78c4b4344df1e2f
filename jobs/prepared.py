"""Queries that are built once.

Django takes ten times as long to build a small query as the database takes to answer it, and starting and
ending a job asks dozens. This is for those; write any other query in the usual way.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from datetime import datetime
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from django.db import connection
from django.db.models import Expression, Field, Model, QuerySet

P = ParamSpec("P")
Row = TypeVar("Row")


class _Argument(Expression):
    def __init__(self, position: int) -> None:
        super().__init__(output_field=Field())
        self.position = position

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        return "%s", [self]


def prepared(build: Callable[P, QuerySet[Any, Row]]) -> Callable[P, list[Row]]:
    """`build` is called once, with stand-ins. It may only compare columns with its arguments.

    They are positional, and each is a number, a string or a time: never a model, a list or None.
    """

    @cache
    def compiled() -> tuple[Any, Any, str, Any]:
        queryset = build(*map(_Argument, range(build.__code__.co_argcount)))  # type: ignore[call-arg, arg-type]
        compiler = queryset.query.get_compiler(connection.alias)
        sql, template = compiler.as_sql()
        return queryset, compiler, sql, template

    @wraps(build)
    def run(*arguments: P.args, **_: P.kwargs) -> list[Row]:
        queryset, compiler, sql, template = compiled()
        values = [
            _adapted(arguments[each.position]) if isinstance(each, _Argument) else each for each in template
        ]
        # Django still runs the query and makes its rows, through copies that are this call's own.
        compiler, query = copy(compiler), copy(queryset.query)
        compiler.connection, compiler.as_sql = connection, lambda: (sql, values)
        query.get_compiler = lambda *_, **__: compiler
        fresh = type(queryset)(queryset.model, query)
        fresh._iterable_class, fresh._fields = queryset._iterable_class, queryset._fields
        return list(fresh)

    return run


def insert_copies(template: Model, columns: Sequence[str], rows: Iterable[Sequence[int | str]]) -> None:
    """Saves an unsaved row many times, with other values in `columns`. The rest are converted only once."""
    fields = [
        each for each in template._meta.concrete_fields if not each.primary_key and each.column not in columns
    ]
    same = [field.get_db_prep_save(getattr(template, field.attname), connection) for field in fields]
    table, *names = map(
        connection.ops.quote_name, [template._meta.db_table, *columns, *(str(f.column) for f in fields)]
    )
    with connection.cursor() as cursor:
        statement = f"INSERT INTO {table} ({', '.join(names)}) VALUES ({', '.join(['%s'] * len(names))})"
        cursor.executemany(statement, [[*row, *same] for row in rows])


def first(rows: list[Row]) -> Row | None:
    return rows[0] if rows else None


def _adapted(value: object) -> object:
    return connection.ops.adapt_datetimefield_value(value) if isinstance(value, datetime) else value
