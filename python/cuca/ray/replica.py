"""One copy of the model, in an actor."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing

from cuca import CucaError, LocalModel, sources
from cuca.protocols import ApiError, Exchange, ModelService
from cuca.protocols.cards import Card
from cuca.protocols.wire import Json
from cuca.ray.cluster import Share
from cuca.ray.loading import load_awaitable
from cuca.ray.stages import Staging


class Replica:
    """Errors are returned, not raised: Ray would wrap them and add its own traceback."""

    def __init__(
        self,
        share: Share,
        name: str | None,
        defaults: Json,
        weights: str | None = None,
        staging: Staging | None = None,
    ) -> None:
        self._share, self._name, self._defaults = share, name, defaults
        self._weights, self._staging = weights, staging
        self._loading: asyncio.Task[ModelService] | None = None

    async def _load(self) -> ModelService:
        if self._staging:
            model = await asyncio.to_thread(load_awaitable, self._share.config, self._staging)
        else:
            model = await LocalModel.load(self._share.config_here())
        if self._weights is not None:
            await asyncio.to_thread(sources.confirm_identity, model.config, self._weights)
        return ModelService(model, self._name, self._defaults)

    async def _service(self) -> ModelService:
        self._loading = self._loading or asyncio.create_task(self._load())
        return await asyncio.shield(self._loading)

    async def ready(self) -> CucaError | None:
        try:
            await self._service()
        except CucaError as error:
            return error
        return None

    async def answer(
        self, route: str, body: Json, exchange: Exchange
    ) -> tuple[Json, set[str]] | ApiError:
        """With `exchange.ignored`, since the caller's own is not the one that gets filled."""
        try:
            return await (await self._service()).answer(route, body, exchange), exchange.ignored
        except (ApiError, CucaError) as error:
            return ApiError.of(error)

    async def frames(
        self, route: str, body: Json, exchange: Exchange
    ) -> AsyncIterator[set[str] | str | ApiError]:
        """`exchange.ignored` takes the place of the empty first frame."""
        try:
            async with aclosing((await self._service()).frames(route, body, exchange)) as frames:
                async for frame in frames:
                    yield frame or exchange.ignored
        except ApiError as error:
            yield error

    async def cards(self, loaded: bool) -> list[Card]:
        return await (await self._service()).cards(loaded)

    async def stats(self) -> dict[str, int]:
        return await (await self._service()).stats()
