"""Loads channel plugins, and passes the stored content of a message to one.

The content has the keys `subject`, `text`, `status`, `details` and `address`, or `problem` in
place of an address that could not be resolved.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

from packtrain.concurrency import run_in_thread
from packtrain.contracts.channel import Channel, ChannelMessage, DeliveryError
from packtrain.contracts.network_connection import format_os_error
from packtrain.loading.plugins import PluginError, Plugins

# Shorter than the outbox's lease, after which another process would send the message too.
_SEND_TIMEOUT = 90.0


async def load_channel(plugins: Plugins, name: str) -> Channel:
    """Return an instance of the channel `name`, or raise PluginError."""
    group = plugins.channels
    channel_type = group.loaded.get(name) or await run_in_thread(group.__getitem__, name)
    return channel_type()


def get_address(content: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the address in `content`. Version 0.1.0 stored its keys at the top level."""
    address: Mapping[str, Any] = content.get("address", content)
    return address


def update_address(content: Mapping[str, Any], updates: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a copy of `content` with `updates` merged into its address."""
    return {**content, "address": {**get_address(content), **updates}}


async def deliver_message(
    plugins: Plugins, channel_name: str, content: Mapping[str, Any], message_id: str
) -> None:
    """Send `content` through the channel `channel_name`, or raise DeliveryError.

    Use the same `message_id` for every attempt: a message can arrive although its attempt timed
    out, and the recipient can then detect the duplicate.
    """
    if address_error := content.get("problem"):
        raise DeliveryError(address_error)
    message = ChannelMessage(
        id=message_id,
        subject=content["subject"],
        text=content["text"],
        status=content["status"],
        details=content.get("details", {}),
    )
    try:
        channel = await load_channel(plugins, channel_name)
        async with asyncio.timeout(_SEND_TIMEOUT):
            await channel.send(message, get_address(content))
    except DeliveryError:
        raise
    except PluginError as error:  # another process may have the plugin
        raise DeliveryError(str(error), is_transient=True) from None
    except OSError as error:
        raise DeliveryError(format_os_error(error), is_unavailable=True) from None
    except Exception as error:
        raise DeliveryError(str(error) or type(error).__name__) from None
