"""Plain inserts and updates, for the same few paths as `jobs.prepared`. Values may not be expressions."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Model

from jobs.prepared import placeholders

M = TypeVar("M", bound=Model)
# Rows in one statement. SQLite takes 32,766 values.
BATCH = 500


def insert(row: M) -> M:
    return insert_all([row])[0]


def insert_all(rows: Iterable[M]) -> list[M]:
    """Saves new rows of one model, and gives each its id."""
    rows, connection = list(rows), connections[DEFAULT_DB_ALIAS]
    for start in range(0, len(rows), BATCH):
        batch: list[Any] = rows[start : start + BATCH]
        model: type[Model] = type(batch[0])
        fields, values = _own_fields(model), []
        for row in batch:
            row._prepare_related_fields_for_save("insert")
            values += [field.get_db_prep_save(getattr(row, field.attname), connection) for field in fields]
        tuples = ", ".join([f"({placeholders(len(fields))})"] * len(batch))
        ids = _changed_ids(f"{_insert_into(model, fields)} VALUES {tuples}", values)
        for row, pk in zip(batch, ids, strict=True):
            row.pk, row._state.adding, row._state.db = pk, False, DEFAULT_DB_ALIAS
    return rows


def insert_copies(template: Model, columns: Sequence[str], rows: Iterable[Sequence[int | str]]) -> None:
    """Saves an unsaved row many times, with other values in `columns`. The rest are converted only once."""
    model, connection = type(template), connections[DEFAULT_DB_ALIAS]
    varied = [model._meta.get_field(column) for column in columns]
    fixed = [field for field in _own_fields(model) if field not in varied]
    same = [field.get_db_prep_save(getattr(template, field.attname), connection) for field in fixed]
    statement = f"{_insert_into(model, varied + fixed)} VALUES ({placeholders(len(varied + fixed))})"
    with connection.cursor() as cursor:
        cursor.executemany(statement, [[*row, *same] for row in rows])


def save(row: Model, *names: str) -> None:
    """Writes these fields of a row that is stored already."""
    update(type(row), {"id": [row.pk]}, {name: row.serializable_value(name) for name in names})


def change(row: Model, **fields: Any) -> None:
    for name, value in fields.items():
        setattr(row, name, value)
    save(row, *fields)


def update(model: type[Model], where: Mapping[str, Sequence[Any]], changes: Mapping[str, Any]) -> list[int]:
    """Changes the rows in which each field of `where` has one of its values. Returns their ids."""
    connection = connections[DEFAULT_DB_ALIAS]
    settings, conditions, values = [], [], []
    for name, value in changes.items():
        field: Any = model._meta.get_field(name)
        settings.append(f'"{field.column}" = %s')
        values.append(field.get_db_prep_save(value.pk if isinstance(value, Model) else value, connection))
    for name, choices in where.items():
        field = model._meta.get_field(name)
        conditions.append(f'"{field.column}" IN ({placeholders(len(choices))})')
        values += [field.get_db_prep_value(choice, connection) for choice in choices]
    table = model._meta.db_table
    return _changed_ids(
        f'UPDATE "{table}" SET {", ".join(settings)} WHERE {" AND ".join(conditions)}', values
    )


@cache
def _own_fields(model: type[Model]) -> list[Any]:
    return [field for field in model._meta.concrete_fields if not field.primary_key]


def _insert_into(model: type[Model], fields: Sequence[Any]) -> str:
    columns = ", ".join([f'"{field.column}"' for field in fields])
    return f'INSERT INTO "{model._meta.db_table}" ({columns})'


def _changed_ids(statement: str, values: list[Any]) -> list[int]:
    with connections[DEFAULT_DB_ALIAS].cursor() as cursor:
        cursor.execute(f"{statement} RETURNING id", values)
        return [pk for (pk,) in cursor.fetchall()]
