"""An environment for Harbor's tasks that name an image: `--env chock_sandbox.harbor:ChockEnvironment`."""

import asyncio
import ipaddress
import shlex
import shutil
import tarfile
import tempfile
import uuid
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities

from .asynchronous import AsyncSandbox
from .errors import StateError
from .values import Policy

WEB_PORTS = (80, 443)
LOG = "chock-audit.jsonl"


def rules_for(host: str) -> list[str]:
    """Harbor's entries have no port, and each of Chock's rules has one."""
    try:
        is_version_6 = ipaddress.ip_network(host, strict=False).version == 6
    except ValueError:
        is_version_6 = False
    return [f"[{host}]:{port}" if is_version_6 else f"{host}:{port}" for port in WEB_PORTS]


class ChockEnvironment(BaseEnvironment):
    def __init__(self, *args: Any, policy: str | None = None, **kwargs: Any) -> None:
        """`policy` names a `chock.toml` that adds to each task's settings."""
        self._policy_file = policy
        self._box: AsyncSandbox | None = None
        super().__init__(*args, **kwargs)

    @staticmethod
    def type() -> str:
        return "chock"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
        )

    def _validate_definition(self) -> None:
        if any(self.environment_dir.glob("docker-compose.y*ml")):
            raise ValueError("Chock runs one container for a task, and this one has a docker-compose file")
        if not self.task_env_config.docker_image:
            raise ValueError("Chock builds no image; build the Dockerfile, and name the result in `docker_image`")
        if self._network_is_public and not self._policy_file:
            raise ValueError(
                "the task wants the whole internet, and Chock allows only named hosts; give the task "
                '`network_mode = "allowlist"`, or list the hosts in a file and pass `--ek policy=chock.toml`'
            )

    @property
    def box(self) -> AsyncSandbox:
        if self._box is None:
            raise StateError("the environment has not started")
        return self._box

    def _policy(self) -> Policy:
        task = self.task_env_config
        allowed = [rule for host in self.network_policy.allowed_hosts for rule in rules_for(host)]
        policy: Policy = {"image": task.docker_image or "", "allow": allowed, "env": self._startup_env()}
        if self._policy_file:
            policy["policy"] = self._policy_file
        if memory := self._effective_memory_mb:
            policy["memory"] = f"{memory}m"
        if disk := self._effective_storage_mb:
            policy["disk"] = f"{disk}m"
        return policy

    async def start(self, force_build: bool) -> None:
        self._box = await AsyncSandbox.create(**self._policy())
        if workdir := self.task_env_config.workdir:
            await self._must(f"mkdir -p {shlex.quote(workdir)}")
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if box := self._box:
            self._box = None
            await (box.close() if delete else box.stop())
            await box.save_log(self.trial_paths.trial_dir / LOG)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        chosen = self._resolve_user(user)
        ran = await self.box.run(
            command,
            cwd=cwd or self.task_env_config.workdir,
            env=self._merge_env(env),
            user=None if chosen is None else str(chosen),
            timeout=timeout_sec,
        )
        if ran.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        stdout, stderr = ran.stdout.decode(errors="replace"), ran.stderr.decode(errors="replace")
        return ExecResult(stdout=stdout, stderr=stderr, return_code=ran.status)

    async def _must(self, command: str) -> None:
        ran = await self.box.run(command, user="root")
        if ran.status != 0:
            raise RuntimeError(f"`{command}` failed: {ran.stderr.decode(errors='replace')}")

    def _archive_path(self) -> str:
        return f"/tmp/.chock-{uuid.uuid4().hex}.tar"

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        with await asyncio.to_thread(open, source_path, "rb") as file:
            await self.box.write_file(target_path, file, user="root")
        await self._must(f"chmod {Path(source_path).stat().st_mode & 0o777:o} {shlex.quote(target_path)}")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        archive, target = self._archive_path(), shlex.quote(target_dir)
        with tempfile.TemporaryFile() as file:
            with tarfile.open(fileobj=file, mode="w") as packed:
                await asyncio.to_thread(packed.add, source_dir, arcname=".")
            file.seek(0)
            await self.box.write_file(archive, file, user="root")
        await self._must(f"mkdir -p {target} && tar -xof {archive} -C {target} && rm {archive}")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile() as file:
            await self.box.download(source_path, file, user="root")
            file.seek(0)
            with await asyncio.to_thread(open, target_path, "wb") as target:
                await asyncio.to_thread(shutil.copyfileobj, file, target)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        archive = self._archive_path()
        await self._must(f"tar -cf {archive} -C {shlex.quote(source_dir)} .")
        with tempfile.TemporaryFile() as file:
            await self.box.download(archive, file, user="root")
            await self._must(f"rm {archive}")
            file.seek(0)
            with tarfile.open(fileobj=file, mode="r:") as packed:
                # The sandbox wrote this archive, so nothing but plain files and directories is taken from it.
                plain = [member for member in packed if member.isfile() or member.isdir()]
                await asyncio.to_thread(packed.extractall, target_dir, plain, filter="data")
