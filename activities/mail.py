"""The confirmation e-mail. SMTP has no key and no look-up, so a doubt here goes to a review."""

from contextlib import closing, suppress
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate
from urllib.parse import unquote, urlsplit

import aiosmtplib
from temporalio import activity

from activities.models import PARCEL_KEY, Goods, ParcelId
from activities.money import Money
from activities.settings import Settings
from temporal_once import Declined, NotSent, OutcomeUnknown, current_operation, guarded

TIMEOUT_SECONDS = 8


class Receipt(ParcelId):
    email: str
    goods: Goods
    price: Money


class Mail:
    def __init__(self, settings: Settings) -> None:
        self._server = urlsplit(settings.smtp_url)
        self._sender = settings.sender

    @guarded(key=PARCEL_KEY)
    @activity.defn
    async def send_confirmation(self, receipt: Receipt) -> None:
        await self.send(receipt, current_operation().id)

    async def send(self, receipt: Receipt, reference: str) -> None:
        message = self._compose(receipt, reference).as_bytes(policy=SMTP)
        server = aiosmtplib.SMTP(
            hostname=self._server.hostname,
            port=self._server.port,
            username=self._server.username and unquote(self._server.username),
            password=self._server.password and unquote(self._server.password),
            use_tls=self._server.scheme == "smtps",
            local_hostname=self._sender.rpartition("@")[2],
            timeout=TIMEOUT_SECONDS,
        )
        with closing(server):
            await self._address(server, receipt.email)
            try:
                await server.data(message)
            except aiosmtplib.SMTPDataError as error:
                raise _refusal(error) from error
            with suppress(aiosmtplib.SMTPException, OSError):  # the message is accepted already
                await server.quit()

    async def _address(self, server: aiosmtplib.SMTP, recipient: str) -> None:
        """Everything before DATA. However it fails, the server has no message to deliver."""
        try:
            await server.connect()
            await server.mail(self._sender)
            await server.rcpt(recipient)
        except aiosmtplib.SMTPRecipientRefused as error:
            raise _refusal(error) from error
        except Exception as error:
            raise NotSent(f"the mail server took no message: {error}") from error

    def _compose(self, receipt: Receipt, reference: str) -> EmailMessage:
        message = EmailMessage()
        message["From"] = self._sender
        message["To"] = receipt.email
        message["Date"] = formatdate()
        message["Subject"] = f"Your order {receipt.order_id} is on its way"
        # A reviewer finds the operation's id in the mail server's log.
        message["Message-ID"] = f"<{reference}@{self._sender.rpartition('@')[2]}>"
        message["X-Order"] = receipt.order_id
        message["X-Item"] = receipt.item
        lines = [f"{quantity} x {sku}" for sku, quantity in receipt.goods.items()]
        message.set_content("\n".join([*lines, f"We charged {receipt.price}."]))
        return message


def _refusal(reply: aiosmtplib.SMTPResponseException) -> Exception:
    """An explicit reply, unlike silence, says that the server did not take the message."""
    if reply.code >= 500:
        return Declined(reply.message)
    return NotSent(reply.message) if reply.code >= 400 else OutcomeUnknown(reply.message)
