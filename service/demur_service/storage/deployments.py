"""The history of activations. The latest one of each deployment is in effect."""

from typing import Any

import sqlalchemy as sa

from demur_core.errors import ConflictError, NotFoundError
from demur_service.schemas.deployments import (
    DEFAULT_DEPLOYMENT,
    MAX_DEPLOYMENTS,
    validate_deployment_name,
)
from demur_service.schemas.registry import Activation
from demur_service.storage.api_keys import check_actor_is_active
from demur_service.storage.audit_log import record_event
from demur_service.storage.database import Database
from demur_service.storage.monitor_runs import copy_suspensions
from demur_service.storage.schema import activations, format_timestamp

_LATEST_NUMBERS = sa.select(sa.func.max(activations.c.number)).group_by(activations.c.deployment)
_SELECT_CURRENT = (
    activations.select()
    .where(activations.c.number.in_(_LATEST_NUMBERS), ~activations.c.retired)
    .order_by(activations.c.deployment != DEFAULT_DEPLOYMENT, activations.c.deployment)
)
_SELECT_NEWEST_FIRST = activations.select().order_by(activations.c.number.desc())


def make_unknown_deployment_error(name: str) -> NotFoundError:
    """Return the error for a valid `name` that was never activated, or is retired."""
    detail = f"There is no deployment `{name}`. An admin creates one by activating a certificate."
    return NotFoundError(detail, code="unknown_deployment")


class DeploymentStore:
    """Append-only: a rollback and a retirement are entries too."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def activate(
        self, model: str, certificate: str | None, actor: str, deployment: str = DEFAULT_DEPLOYMENT
    ) -> Activation:
        """Serve a model fingerprint and a certificate id, which the caller has validated.

        `deployment` is created if it does not exist.

        Raises:
            BadInput: `deployment` is not a valid name.
            ConflictError: It would exceed MAX_DEPLOYMENTS.
        """
        validate_deployment_name(deployment)
        with self._database.write(increment_revision=True) as connection:
            check_actor_is_active(connection, actor)
            names = {each.deployment for each in _read_activations(connection, _SELECT_CURRENT)}
            if len(names | {deployment}) > MAX_DEPLOYMENTS:
                detail = f"A service has at most {MAX_DEPLOYMENTS} deployments: retire one first."
                raise ConflictError(detail, code="too_many_deployments")
            if certificate and not _has_served(connection, deployment, certificate):
                copy_suspensions(connection, deployment, certificate, actor)
            fields = {"deployment": deployment, "model": model, "certificate": certificate}
            record_event(connection, "certificate.activated", actor, **fields)
            return _insert_activation(connection, actor, **fields, retired=False)

    def retire(self, deployment: str, actor: str) -> Activation:
        """Stop serving `deployment`. Its records and its suspensions stay.

        Raises:
            NotFoundError: There is no such deployment.
            ConflictError: It is the default one.
        """
        if deployment == DEFAULT_DEPLOYMENT:
            detail = "The deployment `default` cannot be retired. Suspend its policies instead."
            raise ConflictError(detail, code="default_deployment")
        with self._database.write(increment_revision=True) as connection:
            check_actor_is_active(connection, actor)
            fields = {"deployment": deployment, "model": _get_current(connection, deployment).model}
            record_event(connection, "deployment.retired", actor, **fields)
            return _insert_activation(connection, actor, **fields, certificate=None, retired=True)

    def list_current(self) -> list[Activation]:
        """Return the activation in effect for each deployment: `default`, then by name."""
        with self._database.read() as connection:
            return _read_activations(connection, _SELECT_CURRENT)

    def get_current(self, deployment: str = DEFAULT_DEPLOYMENT) -> Activation:
        """Return the activation in effect. Raises NotFoundError if there is no such deployment."""
        with self._database.read() as connection:
            return _get_current(connection, deployment)

    def list_activations(self, deployment: str = DEFAULT_DEPLOYMENT) -> list[Activation]:
        """Return the history of `deployment`, newest first."""
        query = _SELECT_NEWEST_FIRST.where(activations.c.deployment == deployment)
        with self._database.read() as connection:
            return _read_activations(connection, query)

    def check_known(self, deployment: str) -> None:
        """Raise NotFoundError unless `deployment` exists or is retired."""
        query = sa.select(sa.exists().where(activations.c.deployment == deployment))
        with self._database.read() as connection:
            if not connection.scalar(query):
                raise make_unknown_deployment_error(deployment)

    def has_served(self, deployment: str, certificate: str) -> bool:
        """Return whether the certificate with this id was ever activated in `deployment`."""
        with self._database.read() as connection:
            return _has_served(connection, deployment, certificate)

    def find_deployments(self, certificate: str) -> list[str]:
        """Return the deployments that a request means if it names only a certificate's id.

        That is `default` if it serves the certificate, else all that do, else the last that did,
        else `default`.
        """
        has_certificate = activations.c.certificate == certificate
        with self._database.read() as connection:
            serving = _read_activations(connection, _SELECT_CURRENT.where(has_certificate))
            last = _SELECT_NEWEST_FIRST.where(has_certificate).limit(1)
            names = [each.deployment for each in serving or _read_activations(connection, last)]
        return names if names and DEFAULT_DEPLOYMENT not in names else [DEFAULT_DEPLOYMENT]


def _read_activations(connection: sa.Connection, query: sa.Select[Any]) -> list[Activation]:
    return [Activation.model_validate(row._asdict()) for row in connection.execute(query)]


def _get_current(connection: sa.Connection, deployment: str) -> Activation:
    query = _SELECT_CURRENT.where(activations.c.deployment == deployment)
    if not (current := _read_activations(connection, query)):
        raise make_unknown_deployment_error(deployment)
    return current[0]


def _has_served(connection: sa.Connection, deployment: str, certificate: str) -> bool:
    has_row = sa.exists().where(
        activations.c.deployment == deployment, activations.c.certificate == certificate
    )
    return bool(connection.scalar(sa.select(has_row)))


def _insert_activation(connection: sa.Connection, actor: str, **fields: object) -> Activation:
    last_number = connection.scalar(sa.select(sa.func.max(activations.c.number))) or 0
    row = {"number": last_number + 1, "at": format_timestamp(), "actor": actor, **fields}
    connection.execute(activations.insert(), row)
    return Activation.model_validate(row)
