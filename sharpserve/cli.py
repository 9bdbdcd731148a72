"""The command line. Flags are generated from the settings classes, so each is defined once."""

import difflib
import inspect
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn, TypeVar

import typer
from pydantic import BaseModel, BeforeValidator, ValidationError
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from sharpserve.cluster.config import ClusterConfig
from sharpserve.engine.config import EngineConfig
from sharpserve.errors import EvaluationError, InvalidRequestError, StartupError, escape_control_characters
from sharpserve.evaluation.config import BatchEngineConfig, CalibrateConfig, EvalConfig
from sharpserve.offline.config import BatchConfig, BatchError
from sharpserve.server.config import ServerConfig
from sharpserve.vllm_flags import FLAG_ALIASES, VLLM_FLAGS, check_vllm_flag

Config = TypeVar("Config", bound=BaseModel)
Command = TypeVar("Command", bound=Callable[..., None])

_SHORT_FLAGS = {"input_file": "-i", "output_file": "-o"}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _build_parameter(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    declare = typer.Argument if name == "model" else typer.Option
    names = (f"--{name.replace('_', '-')}", _SHORT_FLAGS[name]) if name in _SHORT_FLAGS else ()
    flag = declare(*names, help=field.description, envvar=f"SHARPSERVE_{name.upper()}", rich_help_panel=panel)
    is_parsed_by_config = any(isinstance(item, BeforeValidator) for item in field.metadata)
    annotation = Annotated[str | None if is_parsed_by_config else field.annotation, flag]  # type: ignore
    default = inspect.Parameter.empty if field.is_required() else field.default
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def add_flags(**panels: type[BaseModel]) -> Callable[[Command], Command]:
    """Give a command that takes `**flags` one flag for each field of the settings classes."""

    def decorate(command: Command) -> Command:
        parameters: dict[str, inspect.Parameter] = {}
        for panel, config_type in panels.items():
            for name, field in config_type.model_fields.items():
                parameters.pop(name, None)  # A field that two classes have goes in the later panel.
                parameters[name] = _build_parameter(name, field, panel.capitalize())
        command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        command.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
        return command

    return decorate


class VllmCompatibleCommand(TyperCommand):
    """Also accepts vLLM's command line."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            spelling: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for spelling in (*parameter.opts, *parameter.secondary_opts)
        }
        try:
            return super().parse_args(ctx, _translate_arguments(args, takes_value | {"--model": True}))
        except StartupError as error:
            _exit_with_error(str(error))


def _translate_arguments(arguments: list[str], takes_value: Mapping[str, bool]) -> list[str]:
    """`takes_value` has the command's own flags. Those of `VLLM_FLAGS` are checked and removed."""
    remaining, options, models = deque(arguments), list[str](), list[str]()

    def pop_value(flag: str) -> str:
        if not remaining or remaining[0].startswith("--"):
            raise StartupError(f"{flag} needs a value.")
        return remaining.popleft()

    while remaining and (argument := remaining.popleft()) != "--":
        if not argument.startswith("-"):
            models.append(argument)
            continue
        flag, separator, value = argument.partition("=")
        if flag[:2] in takes_value and argument[2:]:  # A short flag with its value attached.
            options.append(argument)
            continue
        flag = flag.replace("_", "-")
        flag = FLAG_ALIASES.get(flag, flag)
        name = flag.removeprefix("--no-").removeprefix("--").replace("-", "_")
        if flag == "--model":
            models.append(value if separator else pop_value(flag))
        elif flag in takes_value:
            is_value_next = takes_value[flag] and not separator
            options += [flag, pop_value(flag)] if is_value_next else [flag + separator + value]
        elif name not in VLLM_FLAGS:
            raise _build_unknown_flag_error(flag, list(takes_value))
        elif separator or not VLLM_FLAGS[name].takes_value:
            check_vllm_flag(name, value if separator else not flag.startswith("--no-"), flag)
        else:
            check_vllm_flag(name, pop_value(flag), flag)
    if len(models := [*models, *remaining]) > 1:
        raise StartupError("Too many arguments. Give one model, and one value for each flag.")
    return [*options, "--", *models]


def _build_unknown_flag_error(flag: str, valid_flags: list[str]) -> StartupError:
    if "." in flag and (json_flag := flag.partition(".")[0]) in valid_flags:
        return StartupError(f"{flag} isn't supported. Give {json_flag} a JSON object.")
    matches = difflib.get_close_matches(flag, valid_flags, n=1, cutoff=0.8)
    advice = f"Did you mean {matches[0]}?" if matches else "Omit it, or see --help."
    return StartupError(f"{flag} isn't a flag of this command. {advice}")


def _parse_config(config_type: type[Config], flags: dict[str, Any]) -> Config:
    try:
        return config_type(
            **{name: flags[name] for name in config_type.model_fields if flags[name] is not None}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        _exit_with_error(f"--{str(problem['loc'][0]).replace('_', '-')}: {message}.")


@contextmanager
def _report_errors() -> Iterator[None]:
    """For the commands that can resume."""
    try:
        yield
    except (BatchError, EvaluationError, InvalidRequestError, StartupError) as error:
        _exit_with_error(str(error))
    except KeyboardInterrupt:
        typer.echo("Stopped. Finished answers are saved, and the same command resumes.", err=True)
        raise typer.Exit(130) from None


@contextmanager
def _require_eval_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        _exit_with_error(
            f"{error}. This command needs the eval extra: run pip install '.[eval]' in the repository."
        )


def _exit_with_error(message: str) -> NoReturn:
    typer.echo(f"error: {escape_control_characters(message)}", err=True)
    raise typer.Exit(1)


@app.callback()
def clean_environment() -> None:
    """An OpenAI-compatible inference server that decodes from the model's own hidden states."""
    # Kubernetes and Docker's links set this to a URL for a service named sharpserve. It is not a setting.
    if "://" in os.environ.get("SHARPSERVE_PORT", ""):
        del os.environ["SHARPSERVE_PORT"]


@app.command("serve", cls=VllmCompatibleCommand)
@add_flags(server=ServerConfig, engine=EngineConfig, ray=ClusterConfig)
def run_serve_command(**flags: Any) -> None:
    """Serve a model over HTTP."""
    from sharpserve.server.launch import launch_server  # Imported late, so that --help is quick.

    try:
        launch_server(_parse_config(ServerConfig, flags), _parse_config(EngineConfig, flags))
    except StartupError as error:
        _exit_with_error(str(error))


@app.command("batch", cls=VllmCompatibleCommand)
@add_flags(batch=BatchConfig, engine=EngineConfig)
def run_batch_command(**flags: Any) -> None:
    """Run a file of requests in OpenAI's Batch format, without a server."""
    config, engine_config = _parse_config(BatchConfig, flags), _parse_config(EngineConfig, flags)
    with _report_errors():
        from sharpserve.offline.batch import run_batch

        summary = run_batch(config, engine_config)
    typer.echo(
        f"{config.output_file} has {summary.resumed_count + summary.new_count} results "
        f"({summary.new_count} new, {summary.failed_count} failed).",
        err=True,
    )


@app.command("eval")
@add_flags(evaluation=EvalConfig, engine=BatchEngineConfig)
def run_eval_command(**flags: Any) -> None:
    """Measure what each decoding method does to a model's answers."""
    with _report_errors(), _require_eval_extra():
        from sharpserve.evaluation.evaluate import evaluate

        evaluate(_parse_config(EvalConfig, flags), _parse_config(BatchEngineConfig, flags))


@app.command("calibrate")
@add_flags(calibration=CalibrateConfig, engine=BatchEngineConfig)
def run_calibrate_command(**flags: Any) -> None:
    """Fit the confidence detector and tune the methods for a model, and save them in its profile."""
    with _report_errors(), _require_eval_extra():
        from sharpserve.evaluation.tuning.calibrate import calibrate

        calibrate(_parse_config(CalibrateConfig, flags), _parse_config(BatchEngineConfig, flags))
