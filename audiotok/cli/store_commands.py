"""The commands that read a store."""

import csv
import io
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from audiotok.errors import AudiotokError, format_validation_error

StorePath = Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or URL.")]
VersionNumber = Annotated[int | None, typer.Option(metavar="N", help="The version. [default: the current one]")]


def _for_spreadsheet(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    is_live = isinstance(cell, str) and (
        cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    )
    return f"'{cell}" if is_live else cell


def escape_unprintable(cell: object) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(cell))


def rejects(
    store: StorePath,
    reason: Annotated[str | None, typer.Option(metavar="R", help="Only rows rejected for this reason.")] = None,
    to: Annotated[str | None, typer.Option(metavar="FILE", help="Write a CSV file instead.")] = None,
    version: VersionNumber = None,
    run: Annotated[str | None, typer.Option(metavar="ID", help="List those of a run that published nothing.")] = None,
) -> None:
    """List a version's rejected rows: source, row, audio, reason and detail."""
    from audiotok.io import files
    from audiotok.store.rejects import (
        REJECT_COLUMNS,
        find_unpublished_run,
        format_rejects_command,
        read_rejects,
        read_saved_rejects,
    )
    from audiotok.store.versions import Store

    opened = Store(store)
    if run and version is not None:
        raise AudiotokError("Give --run or --version, not both.")
    if not run and version is None and (later := find_unpublished_run(opened, opened.current())):
        command = format_rejects_command(opened, "--run", later)
        print(f"A later run published nothing. For its rejects: {command}", file=sys.stderr)
    batches = read_saved_rejects(opened, run) if run else read_rejects(opened.version(version).table("ledger"))
    rows: Iterator[Any] = (
        row.values() for batch in batches for row in batch.to_pylist() if reason in (None, row["reason"])
    )
    if to is None:
        print(*REJECT_COLUMNS, sep="\t")
        for row in rows:
            print(*map(escape_unprintable, row), sep="\t")
        return
    with files.atomic_write(files.absolute(to)) as file, io.TextIOWrapper(file, "utf-8-sig", newline="") as text:
        # Every cell quoted, so that a spreadsheet set to another delimiter finds no formula inside one.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(REJECT_COLUMNS)
        writer.writerows(map(_for_spreadsheet, row) for row in rows)


def report(
    store: StorePath,
    to: Annotated[str, typer.Option(metavar="FILE", help="The HTML file to write.")],
    version: VersionNumber = None,
) -> None:
    """Write one page to look at and listen to, which needs no network."""
    from audiotok.io import files
    from audiotok.outputs.exports.report_export import write_page
    from audiotok.store.versions import Store

    if files.path_type(uri := files.absolute(to)) == "directory":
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
    """Write a published version in any format. Runs no stage."""
    from pydantic import ValidationError

    from audiotok.outputs.exports import export_type, export_version
    from audiotok.store.versions import Store

    given = {key: value for key, _, value in (text.partition("=") for text in option or [])} | {
        "format": format,
        "to": to,
    }
    try:
        target = export_type(given).model_validate(given)
    except ValueError as error:
        raise AudiotokError(
            format_validation_error(error) if isinstance(error, ValidationError) else str(error)
        ) from None
    summary = export_version.export_if_changed(Store(store).version(version), target).summary
    print(export_version.format_export_line(summary), *filter(None, [summary.get("warning")]), sep="\n")
