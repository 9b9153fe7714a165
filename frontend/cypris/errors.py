"""Errors that end one request. Each dialect words them in its own shape."""


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field, self.code = status, field, code


class BadRequestError(ApiError):
    def __init__(self, field: str | None, problem: str, code: str | None = None) -> None:
        super().__init__(400, f"{field}: {problem}" if field else problem, field=field, code=code)
        self.problem = problem


class EngineDownError(ApiError):
    def __init__(self, reason: str) -> None:
        super().__init__(503, reason, code="engine_unavailable")


class NoModelError(EngineDownError):
    """The engine answers, but its model has been unloaded, or is still loading."""


class OverloadedError(ApiError):
    def __init__(self, reason: str, retry_seconds: int) -> None:
        super().__init__(429, reason, code="server_overloaded")
        self.retry_seconds = retry_seconds
