"""What the `audiotok` program does besides its commands."""

import logging
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import audiotok
from audiotok.cli import main


def exit_code(*args):
    """Call the entry point in this process, and return its exit code."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(arg) for arg in args])
    return exit_info.value.code


def logging_and_signal_state():
    logger = logging.getLogger("audiotok")
    signal_handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)]
    return logger.level, list(logger.handlers), logger.propagate, signal_handlers


def test_main_runs_a_command_in_process_and_restores_logging_and_signals(capsys):
    before = logging_and_signal_state()
    assert exit_code("inspect", "dmel") == 0
    assert capsys.readouterr().out.startswith("dmel: ")
    assert logging_and_signal_state() == before


def test_main_runs_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(exit_code, "--help").result() == 0


def test_error_is_one_line_on_stderr_with_exit_code_1(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("AUDIOTOK_TRACEBACK", raising=False)
    before = logging_and_signal_state()
    assert exit_code("peek", tmp_path / "missing.csv") == 1
    assert capsys.readouterr() == ("", f"audiotok: There is no table at {tmp_path}/missing.csv.\n")
    assert logging_and_signal_state() == before


def test_traceback_variable_lets_the_error_through(tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIOTOK_TRACEBACK", "1")
    with pytest.raises(audiotok.AudiotokError, match="There is no table"):
        main(["peek", str(tmp_path / "missing.csv")])


def test_version_option_prints_the_package_version(capsys):
    assert exit_code("--version") == 0
    assert capsys.readouterr().out == f"audiotok {audiotok.__version__}\n"


def test_version_option_after_a_command_still_selects_a_dataset_version(corpus, capsys):
    corpus.captioned(1)
    corpus.run()
    capsys.readouterr()
    assert exit_code("verify", corpus.store, "--version", 1) == 0
    assert "are as they were written" in capsys.readouterr().out


def test_help_describes_the_program_and_lists_the_version_option(capsys):
    assert exit_code("--help") == 0
    help_text = capsys.readouterr().out
    assert "Turn audio with captions" in help_text
    assert "--version" in help_text


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder, so that no test touches the real shell's settings."""
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def pretend_shell_is(shell, monkeypatch):
    """Typer detects the shell among the parent processes, which depend on how the tests were started."""
    monkeypatch.setattr("shellingham.detect_shell", lambda: (shell, f"/bin/{shell}"))


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_show_completion_prints_a_script_and_writes_nothing(shell, home, monkeypatch, capsys):
    pretend_shell_is(shell, monkeypatch)
    assert exit_code("--show-completion") == 0
    assert f"_AUDIOTOK_COMPLETE=complete_{shell}" in capsys.readouterr().out
    assert not list(home.iterdir())


def test_install_completion_adds_the_script_to_the_shell_s_settings(home, monkeypatch):
    pretend_shell_is("bash", monkeypatch)
    assert exit_code("--install-completion") == 0
    [script] = home.rglob("audiotok.sh")
    assert "_AUDIOTOK_COMPLETE=complete_bash" in script.read_text()
    assert str(script) in (home / ".bashrc").read_text()


@pytest.mark.parametrize(
    ("typed", "suggestions"),
    [("audiotok ver", {"verify", "versions"}), ("audiotok run --re", {"--recompute"})],
)
def test_shell_is_offered_commands_and_options(typed, suggestions, monkeypatch, capsys):
    monkeypatch.setenv("_AUDIOTOK_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", typed)
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
    assert exit_code() == 0
    assert set(capsys.readouterr().out.split()) == suggestions
