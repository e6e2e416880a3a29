"""A backend for deepagents. Its file tools need `python3` in the sandbox."""

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from .blocking import Sandbox

OUTPUT_LIMIT = 10 << 20

_ERRORS: dict[type[OSError], str] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
}


class ChockBackend(BaseSandbox):
    """Works in a sandbox that the caller has made, and closes."""

    def __init__(self, sandbox: Sandbox, *, timeout: int = 1800) -> None:
        self.sandbox = sandbox
        self._timeout = timeout

    @property
    def id(self) -> str:
        return self.sandbox.name

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        # To deepagents, 0 means no limit.
        seconds = self._timeout if timeout is None else timeout or None
        ran = self.sandbox.run(f"exec 2>&1\n{command}", timeout=seconds, output_limit=OUTPUT_LIMIT)
        output = (ran.stdout + ran.stderr).decode(errors="replace")
        remark = f"\nThe command was ended after {seconds} seconds." if ran.timed_out else ""
        return ExecuteResponse(output + remark, ran.status, ran.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, error="invalid_path")
        try:
            self.sandbox.write_file(path, content)
        except OSError as error:
            return FileUploadResponse(path, error=_ERRORS.get(type(error), str(error)))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, content=self.sandbox.read_file(path))
        except OSError as error:
            return FileDownloadResponse(path, error=_ERRORS.get(type(error), str(error)))
