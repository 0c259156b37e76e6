"""The body of an error response (RFC 9457)."""

from pydantic import BaseModel, Field

PROBLEM_MEDIA_TYPE = "application/problem+json"


class ProblemDocument(BaseModel):
    """The error of a request, or of one image of a batch."""

    type: str = "about:blank"
    title: str = Field(examples=["Unsupported Media Type"])
    status: int = Field(examples=[415])
    code: str = Field(description="A machine-readable cause.", examples=["unsupported_image"])
    detail: str = Field(description="A human-readable explanation.")
