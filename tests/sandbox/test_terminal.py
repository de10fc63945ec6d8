from contextlib import closing

import pytest

from tests.support.terminal import Terminal


@pytest.fixture
def terminal(each):
    with closing(Terminal(each)) as opened:
        opened.run = lambda script: opened.sandboxrun(each.arguments(["sh", "-c", script]))
        yield opened


def test_it_has_a_terminal_of_its_own_that_follows_the_size(terminal):
    ask = "stty size > /dev/tty; read a < /dev/tty; echo got-$a"
    terminal.run(f"trap 'stty size; exit' WINCH; {ask}; while sleep 0.05; do :; done")
    terminal.wait_for("50 120")
    terminal.type("keys")
    terminal.wait_for("got-keys")
    terminal.tmux("resize-window", "-x", "100", "-y", "40")
    terminal.wait_for("40 100")
    terminal.wait_for("exit=0")


def test_ctrl_c_interrupts_and_ctrl_z_suspends(terminal, each):
    terminal.run("echo x > bots/a; echo up-$((1+1)); read a; echo got-$a; sleep 60")
    terminal.wait_for("up-2")
    terminal.press("C-z")
    terminal.wait_for("Stopped")
    terminal.type("fg; echo back=$?")
    terminal.type("again")
    terminal.wait_for("got-again")
    terminal.press("C-c")
    terminal.wait_for("back=130")
    assert not each.has("bots/a")


def test_modes_are_restored_and_nothing_is_typed_into_the_shell(terminal, each):
    push = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSTI, b'#')"
    terminal.type("stty -g > ../before")
    terminal.run(f"python3 -c \"{push}\"; stty raw -echo; printf '\\033[?1049h\\033[?25l\\033[c'; kill -9 $$")
    terminal.wait_for("exit=137")
    terminal.type("stty -g > ../after; echo done-$?")
    terminal.wait_for("done-0")
    assert (each.root / "before").read_text() == (each.root / "after").read_text()
    assert terminal.tmux("display", "-p", "#{alternate_on} #{cursor_flag}") == "0 1\n"


def test_our_messages_wait_while_a_program_draws_the_screen(terminal):
    terminal.run("printf '\\033[?1049h'; echo x > src/new; sleep 0.6; echo drawn-$((1+1)); read a")
    assert "write.allow" not in terminal.wait_for("drawn-2")
    terminal.press("Enter")
    assert "src/new  not in write.allow" in terminal.wait_for("exit=120")


def test_pipes_stay_pipes_beside_a_terminal(terminal, each):
    command = " ".join(each.launcher + each.flags)
    terminal.type(f"echo in | {command} -- sh -c 'tr a-z A-Z; echo tty-$((1+1)) > /dev/tty' | od -c; echo end-$?")
    screen = terminal.wait_for("end-0")
    assert "I   N  \\n" in screen and "tty-2" in screen


def test_a_command_that_cannot_start_is_an_error_and_ours_leaves_no_descriptor(terminal, each):
    each.sh("echo '#!/no/such' > bad; chmod +x bad")
    terminal.sandboxrun(each.arguments(["./bad"]))
    assert "cannot be run inside" in terminal.wait_for("exit=126")
    terminal.run("echo open: $(ls /proc/$$/fd | grep -c 9); exit 127")
    assert "open: 0" in (screen := terminal.wait_for("exit=127")) and "exited with 127" in screen


def test_ctrl_c_lands_nothing_even_if_the_command_exits_with_0(terminal, each):
    terminal.run("trap 'exit 0' INT; echo half > bots/a; echo up-$((1+1)); sleep 60 & wait")
    terminal.wait_for("up-2")
    terminal.press("C-c")
    terminal.wait_for("exit=130")
    assert not each.has("bots/a") and each.cli("apply", "last").code == 0 and each.has("bots/a")


def test_ctrl_c_is_only_a_key_to_a_program_that_reads_it(terminal, each):
    terminal.run("stty raw; echo done > bots/a; echo up-$((1+1)); head -c 1 > /dev/null")
    terminal.wait_for("up-2")
    terminal.press("C-c")
    terminal.wait_for("exit=0")
    assert each.has("bots/a")
