"""Reading the dashboard's pages without a browser."""

from html import unescape

from django.test import Client
from django.utils.html import strip_tags


def signed_in(user):
    client = Client()
    client.force_login(user)
    return client


def text_of(response):
    """What a reader would see, with single spaces."""
    assert response.status_code == 200
    return " ".join(unescape(strip_tags(response.text)).split())


def press(client, path, **fields):
    """Posts a form, and returns the text of the page that it leads to."""
    return text_of(client.post(path, fields, follow=True))
