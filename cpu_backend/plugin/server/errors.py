"""Errors in the shape that vLLM gives its own."""

from http import HTTPStatus

from starlette.responses import JSONResponse, Response


def error_body(status: HTTPStatus, message: str) -> dict[str, object]:
    details = {"message": message, "type": status.phrase, "param": None, "code": status.value}
    return {"error": details}


def error_response(status: HTTPStatus, message: str) -> Response:
    return JSONResponse(error_body(status, message), status)
