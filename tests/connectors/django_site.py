"""Django REST framework's three paginators over the quakes table. Arguments: the database, and a port."""

import sys

import django
import uvicorn
from django.conf import settings

urlpatterns = []


def routes():
    """Django's and its REST framework's modules can be imported only once they are configured."""
    from django.db import models
    from django.urls import path
    from rest_framework import generics, pagination, serializers

    class Quake(models.Model):
        id = models.TextField(primary_key=True)
        time, updated = models.IntegerField(), models.IntegerField()
        mag, place = models.FloatField(null=True), models.TextField(null=True)
        longitude, latitude, depth = models.FloatField(), models.FloatField(), models.FloatField()

        class Meta:
            app_label, db_table = "quakes", "quakes"

    class QuakeSerializer(serializers.ModelSerializer):
        class Meta:
            model, fields = Quake, "__all__"

    class NewestFirst(pagination.CursorPagination):
        ordering = ("-time", "id")

    class Clamped(pagination.LimitOffsetPagination):
        max_limit = 50

    listing = {"queryset": Quake.objects.order_by("id"), "serializer_class": QuakeSerializer}
    paginators = {"cursor": NewestFirst, "offset": Clamped, "pages": pagination.PageNumberPagination}
    return [
        path(f"{name}/", generics.ListAPIView.as_view(pagination_class=paginator, **listing))
        for name, paginator in paginators.items()
    ]


def main(database, port):
    settings.configure(
        ALLOWED_HOSTS=["127.0.0.1"],
        ROOT_URLCONF=__name__,
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": database}},
        REST_FRAMEWORK={
            "PAGE_SIZE": 50,
            "UNAUTHENTICATED_USER": None,
            "DEFAULT_AUTHENTICATION_CLASSES": [],
            "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
        },
    )
    django.setup()
    urlpatterns.extend(routes())
    from django.core.asgi import get_asgi_application

    uvicorn.run(get_asgi_application(), host="127.0.0.1", port=int(port), log_level="error", lifespan="off")


if __name__ == "__main__":
    main(*sys.argv[1:])
