"""`sandbox="chock"` for Inspect AI. Its configuration is a `chock.toml`, and each sample gets a sandbox."""

import io
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from inspect_ai.log import transcript
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from .asynchronous import AsyncSandbox
from .errors import ChockError, LostError, PolicyError, StateError
from .values import Policy

if TYPE_CHECKING:
    from collections.abc import Buffer

CANNOT_RUN = 126


class _Limited(io.BytesIO):
    def write(self, data: "Buffer") -> int:
        count = super().write(data)
        if self.tell() > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return count


def _translated(error: ChockError, user: str | None) -> Exception:
    if isinstance(error, StateError | LostError):
        return SandboxUnavailableError(str(error))
    is_about_the_user = user is not None and (isinstance(error, PolicyError) or user in str(error))
    return SandboxUserUnsupportedError(str(error)) if is_about_the_user else error


@sandboxenv(name="chock")
class ChockSandboxEnvironment(SandboxEnvironment):
    def __init__(self, box: AsyncSandbox) -> None:
        super().__init__()
        self.box = box

    @classmethod
    def config_files(cls) -> list[str]:
        return ["chock.toml"]

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if not isinstance(config, str | None):
            raise PolicyError('Chock is configured by a policy file: write sandbox=("chock", "chock.toml")')
        policy: Policy = {"policy": config} if config else {}
        return {"default": cls(await AsyncSandbox.create(**policy))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            box = environment.as_type(ChockSandboxEnvironment).box
            await box.close()
            await _attach_log(box)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            ran = await self.box.run(cmd, input=input, output_limit=limit, cwd=cwd, env=env, user=user, timeout=timeout)
        except ChockError as error:
            raise _translated(error, user) from error
        stdout, stderr = ran.stdout.decode(errors="replace"), ran.stderr.decode(errors="replace")
        if ran.timed_out:
            raise SandboxTimeoutError(f"the command ran for {timeout} s", truncated_output=stdout, reason="command")
        if ran.truncated:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr)
        if ran.status == CANNOT_RUN and stderr.startswith("chock: ") and "Permission denied" in stderr:
            raise PermissionError(stderr.strip())
        return ExecResult(ran.status == 0, ran.status, stdout, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        try:
            await self.box.write_file(file, contents, user=user)
        except ChockError as error:
            raise _translated(error, user) from error

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        content = _Limited()
        try:
            await self.box.download(file, content, user=user)
        except ChockError as error:
            raise _translated(error, user) from error
        return content.getvalue().decode() if text else content.getvalue()

    def default_polling_interval(self) -> float:
        return 0.2


async def _attach_log(box: AsyncSandbox) -> None:
    """A log can be far larger than a transcript, so the transcript gets a summary and the path of a copy."""
    copy = Path(os.environ.get("CHOCK_INSPECT_LOGS", "logs/chock"), f"{box.name}.jsonl").absolute()
    copy.parent.mkdir(parents=True, exist_ok=True)
    await box.save_log(copy)
    outcomes = Counter([record["outcome"] async for record in box.events() if "outcome" in record])
    verdict = await box.verify()
    summary: dict[str, Any] = {
        "sandbox": box.name,
        "log": str(copy),
        "status": verdict.status,
        "records": verdict.records,
    }
    transcript().info(summary | {"outcomes": dict(outcomes)}, source="chock")
