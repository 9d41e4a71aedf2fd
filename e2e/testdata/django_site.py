"""A whole Django site with the admin's login and the usual one. It serves the address in its argument."""

import sys

import django
from django.conf import settings
from django.core.management import call_command

settings.configure(
    SECRET_KEY="only for this test",
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    STATIC_URL="/static/",
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}},
    INSTALLED_APPS=[f"django.contrib.{app}" for app in ("admin", "auth", "contenttypes", "sessions", "messages")],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
    ],
    TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}],
    SILENCED_SYSTEM_CHECKS=["admin.E402", "admin.E404"],
)
django.setup()

from django.contrib import admin
from django.contrib.auth.models import User
from django.contrib.auth.views import LoginView
from django.urls import path

urlpatterns = [
    path("admin/", admin.site.urls),
    path("accounts/login/", LoginView.as_view(template_name="admin/login.html", redirect_authenticated_user=True)),
]

call_command("migrate", verbosity=0)
for name in ("ada", "bob"):
    User.objects.create_superuser(name, password="the-right-one")
call_command("runserver", sys.argv[1], use_reloader=False)
