"""The commands that read a version from a store: `rejects`, `report` and `export`.

A store is the folder in which runs keep their results. A version is a numbered snapshot of the dataset that a run
published there. Its ledger is the table that lists every input row, with the reason if the row was rejected.
"""

import csv
import io
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from audiotok.errors import AudiotokError, format_validation_error
from audiotok.io.spreadsheet_text import could_be_formula

StorePath = Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or URL.")]
VersionNumber = Annotated[int | None, typer.Option(metavar="N", help="The version. [default: the current one]")]


def rejects(
    store: StorePath,
    reason: Annotated[str | None, typer.Option(metavar="R", help="List only the rows with this reason.")] = None,
    to: Annotated[str | None, typer.Option(metavar="FILE", help="Write a CSV file instead.")] = None,
    version: VersionNumber = None,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="List the rejected rows of a run that published nothing.")
    ] = None,
) -> None:
    """List a version's rejected rows: source, row, audio, reason and detail."""
    from audiotok.store.rejects import REJECT_COLUMNS

    rejected_rows = _read_rejected_rows(store, version, run)
    cells_by_row = (row.values() for row in rejected_rows if reason is None or row["reason"] == reason)
    if to is not None:
        _write_csv(to, REJECT_COLUMNS, cells_by_row)
        return
    print(*REJECT_COLUMNS, sep="\t")
    for cells in cells_by_row:
        print("\t".join(escape_unprintable(cell) for cell in cells))


def _read_rejected_rows(store_path: str, version: int | None, run_id: str | None) -> Iterator[dict[str, Any]]:
    """Return the rejected rows of a run, or else of a version. With neither, use the current version.

    Each row is a dict of source, row, audio, reason and detail. When the current version is used and a later run
    published nothing, this also prints the command that lists that run's rejects.
    """
    from audiotok.store.rejects import find_unpublished_run, format_rejects_command, read_rejects, read_saved_rejects
    from audiotok.store.versions import Store

    store = Store(store_path)
    if run_id and version is not None:
        raise AudiotokError("Give --run or --version, not both.")

    if not run_id and version is None:
        # The user may be looking for the rejects that stopped the latest run from publishing.
        later_run_id = find_unpublished_run(store, store.current())
        if later_run_id:
            command = format_rejects_command(store, "--run", later_run_id)
            print(f"A later run published nothing. For its rejects: {command}", file=sys.stderr)

    batches = read_saved_rejects(store, run_id) if run_id else read_rejects(store.version(version).table("ledger"))
    return (row for batch in batches for row in batch.to_pylist())


def _write_csv(path: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file that is safe to open in a spreadsheet, whatever its cells hold."""
    from audiotok.io import files

    with files.atomic_write(files.absolute(path)) as file, io.TextIOWrapper(file, "utf-8-sig", newline="") as text:
        # Every text is quoted, so that a spreadsheet set to another delimiter cannot find a formula inside a cell.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(header)
        for cells in rows:
            writer.writerow(_escape_formula(cell) for cell in cells)


def _escape_formula(cell: object) -> object:
    """Put an apostrophe before a text that a spreadsheet would run as a formula. Return any other cell unchanged."""
    return f"'{cell}" if isinstance(cell, str) and could_be_formula(cell) else cell


def escape_unprintable(cell: object) -> str:
    """Return a value as text that is safe to print, with control characters written as Python's escape sequences."""
    # `repr` gives the escape sequence between two quotes, which the slice removes.
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(cell))


def report(
    store: StorePath,
    to: Annotated[str, typer.Option(metavar="FILE", help="The HTML file to write.")],
    version: VersionNumber = None,
) -> None:
    """Write an HTML report of a version, with clips to listen to. The page works offline."""
    from audiotok.io import files
    from audiotok.outputs.exports.report_export import write_page
    from audiotok.store.versions import Store

    uri = files.absolute(to)
    if files.path_type(uri) == "directory":
        raise AudiotokError(f"{uri} is a folder. Name a file, such as report.html.")
    write_page(Store(store).version(version), uri)
    print(uri)


def export(
    store: StorePath,
    format: Annotated[str, typer.Option(help="lm, audio, dpo, npy, jsonl, parquet or report.")],
    to: Annotated[str, typer.Option(metavar="FOLDER", help="Where to write it.")],
    version: VersionNumber = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="One of the format's options, such as frames=6016.")
    ] = None,
) -> None:
    """Write a published version in any format. No stage is run."""
    from pydantic import ValidationError

    from audiotok.outputs.exports import export_type, export_version
    from audiotok.store.versions import Store

    # These are the keys that an entry of a recipe's `exports` would have.
    settings = {}
    for key_and_value in option or []:
        key, _, value = key_and_value.partition("=")
        settings[key] = value
    settings.update(format=format, to=to)

    try:
        exporter_class = export_type(settings)
        exporter = exporter_class.model_validate(settings)
    except ValidationError as error:
        raise AudiotokError(format_validation_error(error)) from None
    except ValueError as error:
        raise AudiotokError(str(error)) from None

    # Nothing is written if the folder already holds this export of this version.
    summary = export_version.export_if_changed(Store(store).version(version), exporter).summary
    print(export_version.format_export_line(summary))
    if summary.get("warning"):
        print(summary["warning"])
