from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('jobs', '0002_default_queue'),
    ]

    operations = [
        migrations.AlterField(
            model_name='attempt',
            name='setback',
            field=models.CharField(blank=True, choices=[('failure', 'Failure'), ('start', 'Start'), ('hang', 'Hang'), ('restart', 'Restart'), ('fallback', 'Fallback'), ('node', 'Node')], max_length=16),
        ),
    ]
